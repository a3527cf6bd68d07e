//! Messages, translated for the service.

use std::time::Duration;

use russet_service::{
    Constraint, Content, Conversation, Error, Field, ImageSource, Message, Params, Part, Prompt, Request, ScoreRequest,
    Tool, ToolCall, ToolChoice,
};

use crate::proto;
use crate::proto::params::{Constraint as WireConstraint, ToolChoice as WireToolChoice};
use crate::proto::prompt::Kind;

pub fn generate(request: proto::GenerateRequest, timeout: Option<Duration>) -> Result<Request, Error> {
    let prompts = prompts(Field::Prompt, request.prompts)?;
    Ok(Request { timeout, ..Request::batch(prompts, params(request.params.unwrap_or_default())?) })
}

pub fn score(request: proto::ScoreRequest, timeout: Option<Duration>) -> Result<ScoreRequest, Error> {
    Ok(ScoreRequest {
        query: request.query.map(|query| prompt(Field::Query, query)).transpose()?,
        items: prompts(Field::Items, request.items)?,
        label_token_ids: request.label_token_ids.into_iter().map(|labels| labels.ids).collect(),
        item_first: request.item_first,
        apply_softmax: request.apply_softmax,
        temperature: request.temperature,
        cache_salt: request.cache_salt,
        timeout,
    })
}

fn prompts(field: Field, prompts: Vec<proto::Prompt>) -> Result<Vec<Prompt>, Error> {
    prompts.into_iter().map(|each| prompt(field, each)).collect()
}

pub fn prompt(field: Field, prompt: proto::Prompt) -> Result<Prompt, Error> {
    let bare = match prompt.kind {
        Some(Kind::Text(text)) => Prompt::Text(text),
        Some(Kind::Tokens(tokens)) => Prompt::Tokens(tokens.ids),
        Some(Kind::Chat(chat)) => Prompt::Chat(conversation(chat)?),
        None => return Err(Error::invalid(field, "must set `text`, `tokens` or `chat`")),
    };
    let images = prompt.images.into_iter().map(|each| image(Field::Images, each));
    Ok(bare.with_images(images.collect::<Result<_, _>>()?))
}

fn image(field: Field, image: proto::Image) -> Result<ImageSource, Error> {
    match image.source {
        Some(proto::image::Source::Data(file)) => Ok(ImageSource::File(file.into())),
        Some(proto::image::Source::Url(url)) => Ok(ImageSource::Url(url.trim().into())),
        None => Err(Error::invalid(field, "holds an image that sets neither `data` nor `url`")),
    }
}

fn message(message: proto::Message) -> Result<Message, Error> {
    let proto::Message { role, content, name, parts, reasoning, tool_calls, tool_call_id } = message;
    let field = Field::Other("parts");
    let part = |part: proto::Part| match part.kind {
        Some(proto::part::Kind::Text(text)) => Ok(Part::Text(text)),
        Some(proto::part::Kind::Image(each)) => image(field, each).map(Part::Image),
        None => Err(Error::invalid(field, "holds a part that sets neither `text` nor `image`")),
    };
    let content = match (parts.is_empty(), content.is_empty()) {
        (true, _) => Content::Text(content),
        (false, true) => Content::Parts(parts.into_iter().map(part).collect::<Result<_, _>>()?),
        (false, false) => return Err(Error::invalid(field, "cannot be combined with `content`; make that a part")),
    };
    let call = |proto::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    let tool_calls = tool_calls.into_iter().map(call).collect();
    Ok(Message { role: role.parse()?, content, name, reasoning, tool_calls, tool_call_id })
}

fn tool(proto::Tool { name, description, parameters, strict }: proto::Tool) -> Result<Tool, Error> {
    let parameters = (!parameters.is_empty()).then(|| schema(Field::Tools, &parameters)).transpose()?;
    Ok(Tool { name, description, parameters, strict })
}

fn schema(field: Field, text: &str) -> Result<serde_json::Value, Error> {
    serde_json::from_str(text)
        .map_err(|error| Error::invalid(field, format!("holds a schema that is not valid JSON: {error}")))
}

fn constraint(constraint: Option<WireConstraint>) -> Result<Option<Constraint>, Error> {
    Ok(Some(match constraint {
        None | Some(WireConstraint::JsonObject(false)) => return Ok(None),
        Some(WireConstraint::JsonObject(true)) => Constraint::JsonObject,
        Some(WireConstraint::JsonSchema(text)) => Constraint::JsonSchema(schema(Field::Constraint, &text)?),
        Some(WireConstraint::Regex(pattern)) => Constraint::Regex(pattern),
        Some(WireConstraint::Choice(choice)) => Constraint::Choice(choice.texts),
        Some(WireConstraint::Grammar(source)) => Constraint::Grammar(source),
    }))
}

fn tool_choice(choice: Option<WireToolChoice>) -> Result<ToolChoice, Error> {
    match choice {
        None => Ok(ToolChoice::Auto),
        Some(WireToolChoice::ToolName(name)) => Ok(ToolChoice::Named(name)),
        Some(WireToolChoice::ToolMode(mode)) => match proto::ToolMode::try_from(mode) {
            Ok(proto::ToolMode::Auto) => Ok(ToolChoice::Auto),
            Ok(proto::ToolMode::None) => Ok(ToolChoice::None),
            Ok(proto::ToolMode::Required) => Ok(ToolChoice::Required),
            Err(_) => Err(Error::invalid(Field::Other("tool_mode"), format!("is {mode}, which is no ToolMode"))),
        },
    }
}

fn conversation(chat: proto::Chat) -> Result<Conversation, Error> {
    let template_kwargs = match chat.chat_template_kwargs.as_str() {
        "" => serde_json::Map::new(),
        json => serde_json::from_str(json)
            .map_err(|_| Error::invalid(Field::TemplateKwargs, r#"must be a JSON object, such as {"key": true}"#))?,
    };
    Ok(Conversation {
        messages: chat.messages.into_iter().map(message).collect::<Result<_, Error>>()?,
        add_generation_prompt: chat.add_generation_prompt,
        continue_final_message: chat.continue_final_message,
        template_kwargs,
        tools: chat.tools.into_iter().map(tool).collect::<Result<_, _>>()?,
        reasoning_effort: chat.reasoning_effort.map(|level| level.parse()).transpose()?,
    })
}

fn params(params: proto::Params) -> Result<Params, Error> {
    Ok(Params {
        n: params.n.map(i64::from),
        max_tokens: params.max_tokens.map(i64::from),
        min_tokens: params.min_tokens.map(i64::from),
        temperature: params.temperature,
        top_k: params.top_k.map(i64::from),
        top_p: params.top_p,
        min_p: params.min_p,
        frequency_penalty: params.frequency_penalty,
        presence_penalty: params.presence_penalty,
        repetition_penalty: params.repetition_penalty,
        logit_bias: params.logit_bias.into_iter().collect(),
        allowed_token_ids: Some(params.allowed_token_ids).filter(|ids| !ids.is_empty()),
        seed: params.seed,
        stop: params.stop,
        stop_token_ids: params.stop_token_ids,
        ignore_eos: params.ignore_eos,
        include_stop: params.include_stop,
        skip_special_tokens: params.skip_special_tokens,
        add_special_tokens: params.add_special_tokens,
        logprobs: params.logprobs.map(i64::from),
        prompt_logprobs: params.prompt_logprobs.map(i64::from),
        prompt_logprobs_start: params.prompt_logprobs_start.map(i64::from),
        logprob_token_ids: params.logprob_token_ids,
        echo: params.echo,
        progress: params.return_progress,
        repeats_prompt_ids: false,
        constraint: constraint(params.constraint)?,
        tool_choice: tool_choice(params.tool_choice)?,
        parallel_tool_calls: params.parallel_tool_calls,
        thinking_budget: params.thinking_token_budget.map(i64::from),
        cache_salt: params.cache_salt,
    })
}

/// The name of a field of `GenerateRequest`, where that is not the usual one.
pub fn spell(field: Field) -> Option<&'static str> {
    match field {
        Field::Prompt => Some("prompts"),
        Field::Constraint => Some("constraint"),
        Field::PromptLogprobsStart => Some("prompt_logprobs_start"),
        _ => None,
    }
}
