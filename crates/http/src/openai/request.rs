//! Request bodies, translated for the service.

use russet_service::{Field, Params, Prompt, Request, ToolChoice, limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, Chat};
use crate::error::{ApiError, Result};
use crate::input::Prompts;
use crate::object::{Object, groups, required};
use crate::params::{Parameters, Spelling, check_id, default_limit};
use crate::{body, unsupported};

const COMPLETIONS_MAX_TOKENS: i64 = 16;

groups! {
    /// OpenAI's request, with extensions of vLLM, SGLang and llama.cpp.
    #[schemars(extend("required" = ["messages"]))]
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name three apples."}], "max_tokens": 8}))]
    pub struct ChatRequest {
        chat: Chat,
        own: ChatFields,
        shared: Shared,
    }
}

groups! {
    /// OpenAI's request, with extensions of vLLM, SGLang and llama.cpp.
    #[schemars(example = json!({"prompt": "Three apples:", "max_tokens": 8}))]
    pub struct CompletionRequest {
        own: CompletionFields,
        shared: Shared,
    }
}

groups! {
    pub struct Shared {
        parameters: Parameters,
        reply: ReplyFields,
    }
}

/// What a request says about its reply.
pub struct Format {
    pub api: Api,
    pub stream: bool,
    pub final_usage: bool,
    pub continuous_usage: bool,
    pub echo: bool,
    /// The number of alternatives in `logprobs`, if that was asked for.
    pub logprobs: Option<usize>,
    /// The same for vLLM's `prompt_logprobs`.
    pub prompt_logprobs: Option<usize>,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    pub reasoning: bool,
    spelling: Spelling,
}

impl body::Format for Format {
    fn spell(&self, field: Field) -> Option<&'static str> {
        match (self.api, field) {
            (Api::Chat, Field::Prompt) => Some("messages"),
            (Api::Chat, Field::Logprobs) if self.logprobs > Some(0) => Some("top_logprobs"),
            (Api::Completions, Field::PromptLogprobs) if self.prompt_logprobs.is_none() => Some("logprobs"),
            _ => self.spelling.of(field),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct ReplyFields {
    /// Becomes part of the reply's `id`, and names the request in the log.
    #[schemars(length(max = limits::ID_BYTES))]
    request_id: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Whether a stream reports `prompt_progress` during prefill.
    return_progress: Option<bool>,
    /// Reports each prompt token, with this many alternatives.
    #[schemars(range(min = 0, max = limits::ALTERNATIVES))]
    prompt_logprobs: Option<i64>,
    /// Reports these tokens in place of the likeliest.
    #[schemars(length(max = limits::TOKEN_LIST))]
    logprob_token_ids: Option<Vec<u32>>,
    return_token_ids: Option<bool>,
    include_reasoning: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct ChatFields {
    /// `auto`, `none`, `required`, or `{"type": "function", "function": {"name": NAME}}`.
    #[serde(default)]
    #[schemars(example = &"required")]
    tool_choice: Value,
    logprobs: Option<bool>,
    #[schemars(range(min = 0, max = limits::ALTERNATIVES))]
    top_logprobs: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
struct CompletionFields {
    #[schemars(required)]
    prompt: Option<Prompts>,
    /// Whether the text, and any logprobs, start with the prompt.
    echo: Option<bool>,
    /// Reports each token, with this many alternatives.
    #[schemars(range(min = 0, max = limits::ALTERNATIVES))]
    logprobs: Option<i64>,
    #[schemars(skip)]
    top_logprobs: Option<i64>,
}

pub fn chat(ChatRequest { chat, own, shared }: ChatRequest, body: &Object) -> Result<(Request, Format)> {
    unsupported::refuse(body, &[unsupported::GENERATION, unsupported::IMAGE_DATA, unsupported::CHAT])?;
    let conversation = required("messages", chat.conversation()?)?;
    let ChatFields { tool_choice: choice, logprobs, top_logprobs } = own;
    let (wanted, alternatives) = (logprobs == Some(true), top_logprobs.unwrap_or(0));
    if !wanted && alternatives != 0 {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    let id = shared.reply.request_id.clone();
    let (mut params, format) = translate(shared, body, Api::Chat, wanted.then_some(alternatives), false)?;
    params.tool_choice = tool_choice(&choice, choice["function"]["name"].as_str().map(String::from))?;
    Ok((Request { id, ..Request::new(Prompt::Chat(conversation), params) }, format))
}

/// `named` is the function that `choice` names, which chat and Responses keep in different places.
pub fn tool_choice(choice: &Value, named: Option<String>) -> Result<ToolChoice> {
    Ok(match (choice.as_str(), named) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name),
        _ => return Err(ApiError::invalid("tool_choice", "must be `auto`, `none` or `required`, or name a function")),
    })
}

pub fn completions(
    CompletionRequest { own, shared }: CompletionRequest,
    body: &Object,
    server_limit: Option<usize>,
) -> Result<(Request, Format)> {
    unsupported::refuse(body, &[unsupported::GENERATION, unsupported::IMAGE_DATA, unsupported::RAW])?;
    let CompletionFields { prompt, echo, logprobs, top_logprobs } = own;
    let Prompts(prompts) = required("prompt", prompt)?;
    if top_logprobs.is_some_and(|count| count != 0 && Some(count) != logprobs) {
        return Err(ApiError::invalid(
            "top_logprobs",
            "belongs to chat; here `logprobs` is the number of alternatives",
        ));
    }
    let id = shared.reply.request_id.clone();
    let (mut params, format) = translate(shared, body, Api::Completions, logprobs, echo == Some(true))?;
    default_limit(&mut params, server_limit, COMPLETIONS_MAX_TOKENS);
    Ok((Request { id, ..Request::batch(prompts, params) }, format))
}

fn translate(shared: Shared, body: &Object, api: Api, logprobs: Option<i64>, echo: bool) -> Result<(Params, Format)> {
    let fields = shared.reply;
    let (params, spelling) = shared.parameters.translate(body, None)?;
    let logprob_token_ids = fields.logprob_token_ids.unwrap_or_default();
    // These replies have no place for the position after the prompt.
    if params.max_tokens == Some(0) && !logprob_token_ids.is_empty() && !echo && fields.prompt_logprobs.is_none() {
        let problem = "has nothing to report when the token limit is 0; raise it to 1, or use /v1/score";
        return Err(ApiError::invalid("logprob_token_ids", problem));
    }
    check_id("request_id", fields.request_id.as_deref().unwrap_or_default())?;
    let stream = fields.stream == Some(true);
    let stream_options = fields.stream_options.unwrap_or_default();
    // The prompt is scored once for both `echo` and `prompt_logprobs`. As unsigned, a negative count is the larger,
    // and so reaches the service, which refuses it.
    let prompt_counts = [fields.prompt_logprobs, logprobs.filter(|_| echo)];
    let params = Params {
        logprobs,
        prompt_logprobs: prompt_counts.into_iter().flatten().max_by_key(|count| count.cast_unsigned()),
        logprob_token_ids,
        echo,
        progress: stream && fields.return_progress == Some(true),
        repeats_prompt_ids: api == Api::Completions && fields.return_token_ids == Some(true),
        ..params
    };
    let format = Format {
        api,
        stream,
        final_usage: stream_options.include_usage == Some(true),
        continuous_usage: stream_options.continuous_usage_stats == Some(true),
        echo,
        logprobs: logprobs.map(|count| count as usize),
        prompt_logprobs: fields.prompt_logprobs.map(|count| count as usize),
        token_ids: fields.return_token_ids == Some(true),
        tokens_as_ids: fields.return_tokens_as_token_ids == Some(true),
        reasoning: fields.include_reasoning != Some(false),
        spelling,
    };
    Ok((params, format))
}
