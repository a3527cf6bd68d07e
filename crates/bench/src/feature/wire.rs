//! A call as each HTTP API spells it, and the token counts in each one's reply.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use russet_service::{Constraint, Content, Conversation, Effort, ImageSource, Params, Part, Prompt, Tool, ToolChoice};
use serde_json::{Value, json};

use super::call::{Call, Counts};
use crate::client::LABELS;

/// One of Russet's HTTP APIs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Api {
    /// Completions for a text, and chat completions for a chat
    Openai,
    /// OpenAI's Responses
    Responses,
    /// Anthropic's Messages
    Messages,
    /// SGLang's /generate and /v1/score
    Sglang,
}

/// The path and the body. An API that lacks a feature gets it in another's spelling, and so refuses it by name.
pub fn request(api: Api, call: &Call) -> Result<(&'static str, Value)> {
    let (prompt, params, stream) = match call {
        Call::Generate { prompt, params, stream } => (prompt, params, stream),
        Call::Score { query, items } => {
            ensure!(api == Api::Sglang, "only SGLang's API, gRPC and the library score items");
            return Ok(("/v1/score", json!({"query": query, "items": items, "label_token_ids": LABELS})));
        }
    };
    let (sampling, must_call) = (sampling(params), params.tool_choice == ToolChoice::Required);
    let (path, own) = match (api, prompt) {
        (Api::Sglang, Prompt::Text(text)) => {
            let body = json!({
                "text": text, "sampling_params": sampling, "stream": stream, "cache_salt": params.cache_salt,
                "return_logprob": params.logprobs.is_some(), "top_logprobs_num": params.logprobs,
                "logprob_start_len": params.prompt_logprobs_start,
            });
            return Ok(("/generate", joined([body])));
        }
        _ if params.prompt_logprobs_start.is_some() => {
            bail!("only SGLang's API, gRPC and the library report logprobs from the middle of a prompt")
        }
        (Api::Openai, Prompt::Text(text)) => ("/v1/completions", json!({"prompt": text, "logprobs": params.logprobs})),
        (Api::Openai, Prompt::Tokens(ids)) => ("/v1/completions", json!({"prompt": ids})),
        (Api::Openai, Prompt::Chat(chat)) => {
            let own = json!({
                "logprobs": params.logprobs.is_some(), "top_logprobs": params.logprobs,
                "tool_choice": must_call.then_some("required"),
            });
            ("/v1/chat/completions", joined([prompt_fields(prompt), own, effort(chat)]))
        }
        (Api::Responses, Prompt::Chat(chat)) => {
            let tool = |tool| joined([json!({"type": "function"}), function(tool, "parameters")]);
            let own = json!({
                "input": messages(chat, |url| json!({"type": "input_image", "image_url": url})),
                "tools": chat.tools.iter().map(tool).collect::<Value>(),
                "tool_choice": must_call.then_some("required"), "top_logprobs": params.logprobs,
            });
            ("/v1/responses", joined([own, effort(chat)]))
        }
        (Api::Messages, Prompt::Chat(chat)) => {
            let own = json!({
                "messages": messages(chat, |url| json!({"type": "image", "source": {"type": "url", "url": url}})),
                "tools": chat.tools.iter().map(|tool| function(tool, "input_schema")).collect::<Value>(),
                "tool_choice": must_call.then(|| json!({"type": "any"})), "top_logprobs": params.logprobs,
            });
            ("/v1/messages", joined([own, effort(chat)]))
        }
        _ => bail!("this API does not take this feature's kind of prompt"),
    };
    let usage = (*stream && api == Api::Openai).then(|| json!({"include_usage": true}));
    Ok((
        path,
        joined([own, sampling, json!({"stream": stream, "stream_options": usage, "cache_salt": params.cache_salt})]),
    ))
}

/// A text or a chat, as `/tokenize` and OpenAI's routes take it.
pub fn prompt_fields(prompt: &Prompt) -> Value {
    match prompt {
        Prompt::Chat(chat) => {
            let tool = |tool| json!({"type": "function", "function": function(tool, "parameters")});
            let messages = messages(chat, |url| json!({"type": "image_url", "image_url": {"url": url}}));
            joined([
                json!({"messages": messages, "tools": chat.tools.iter().map(tool).collect::<Value>()}),
                effort(chat),
            ])
        }
        Prompt::Text(text) => json!({"prompt": text}),
        _ => json!({}),
    }
}

fn effort(chat: &Conversation) -> Value {
    json!({"reasoning_effort": chat.reasoning_effort.map(Effort::name)})
}

fn messages(chat: &Conversation, image: fn(String) -> Value) -> Value {
    let part = |part: &Part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(ImageSource::File(file)) => {
            image(format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(file)))
        }
        Part::Image(ImageSource::Url(url)) => image(url.to_string()),
    };
    let content = |content: &Content| match content {
        Content::Text(text) => json!(text),
        Content::Parts(parts) => parts.iter().map(part).collect(),
    };
    chat.messages
        .iter()
        .map(|message| json!({"role": message.role.name(), "content": content(&message.content)}))
        .collect()
}

fn function(tool: &Tool, schema_key: &str) -> Value {
    json!({"name": tool.name, "description": tool.description, schema_key: tool.parameters})
}

/// The fields that every API takes under the same names.
fn sampling(params: &Params) -> Value {
    let bias: Value = params.logit_bias.iter().map(|(token, bias)| (token.to_string(), *bias)).collect();
    let constraint = match &params.constraint {
        Some(Constraint::JsonSchema(schema)) => json!({"json_schema": schema}),
        Some(Constraint::Regex(pattern)) => json!({"regex": pattern}),
        Some(Constraint::Grammar(source)) => json!({"grammar": source}),
        _ => json!({}),
    };
    let fields = json!({
        "n": params.n, "max_tokens": params.max_tokens, "ignore_eos": params.ignore_eos, "seed": params.seed,
        "temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p, "min_p": params.min_p,
        "frequency_penalty": params.frequency_penalty, "presence_penalty": params.presence_penalty,
        "repetition_penalty": params.repetition_penalty, "logit_bias": bias, "stop": params.stop,
    });
    joined([fields, constraint])
}

/// The fields of all `objects`, without those that are null.
fn joined<const N: usize>(objects: [Value; N]) -> Value {
    let entries = objects.into_iter().filter_map(|object| serde_json::from_value::<serde_json::Map<_, _>>(object).ok());
    entries.flatten().filter(|(_, value)| !value.is_null()).collect()
}

/// What the last usage in a reply says, be that a stream or one object.
pub fn counts(body: &[u8]) -> Result<Counts> {
    let body = String::from_utf8_lossy(body);
    let objects = body.lines().rev().map(|line| line.trim_start_matches("data: ")).filter(|line| line.starts_with('{'));
    for object in objects {
        let object: Value = serde_json::from_str(object).context("the reply is not JSON")?;
        ensure!(object["error"].is_null(), "the stream ended with an error: {}", object["error"]);
        let places = [&object["usage"], &object["response"]["usage"], &object["meta_info"]];
        if let Some(usage) = places.into_iter().find(|usage| usage.is_object()) {
            let sum = |keys: &[&str]| keys.iter().filter_map(|&key| usage[key].as_u64()).sum::<u64>() as usize;
            let prompt = sum(&["prompt_tokens", "input_tokens", "cache_read_input_tokens"]);
            return Ok(Counts { prompt, output: sum(&["completion_tokens", "output_tokens"]) });
        }
    }
    bail!("the reply has no usage count")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_apis_last_usage_is_found() {
        for reply in [
            "data: {\"usage\":null}\n\ndata: {\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":2}}\n\ndata: [DONE]\n",
            "event: a\ndata: {\"response\":{\"usage\":{\"input_tokens\":5,\"output_tokens\":2}}}\n\n",
            "data: {\"usage\":{\"input_tokens\":1,\"cache_read_input_tokens\":4,\"output_tokens\":2}}\n\ndata: {}\n",
            "{\"meta_info\":{\"prompt_tokens\":5,\"completion_tokens\":2}}",
        ] {
            assert_eq!(counts(reply.as_bytes()).unwrap(), Counts { prompt: 5, output: 2 }, "{reply}");
        }
        let failed = counts(b"data: {\"usage\":{}}\n\ndata: {\"error\":\"full\"}\n").unwrap_err();
        assert!(failed.to_string().contains("full"), "{failed}");
    }
}
