//! vLLM's `/tokenize` and `/detokenize`.

use axum::response::Response;
use russet_service::{Prompt, Service};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::object::{Object, groups, required};
use crate::{openai, reply, unsupported};

/// Writing out more tokens than this takes long enough to be felt in other streams.
pub const MANY_TOKENS: usize = 16 << 10;

groups! {
    /// One of `prompt` and `messages`.
    #[schemars(example = json!({"prompt": "Name three apples."}))]
    pub struct TokenizeRequest {
        own: TokenizeFields,
        chat: openai::Chat,
    }
}

#[derive(Deserialize, JsonSchema)]
struct TokenizeFields {
    prompt: Option<String>,
    /// By default true for `prompt` and false for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<String>>,
}

fn translate(TokenizeRequest { mut own, chat }: TokenizeRequest, body: &Object) -> Result<(Prompt, TokenizeFields)> {
    unsupported::refuse(body, &[unsupported::TOKENIZE, unsupported::IMAGE_DATA])?;
    match (own.prompt.take(), chat.conversation()?) {
        (Some(text), None) => unsupported::refuse(body, &[unsupported::RAW]).map(|()| (Prompt::Text(text), own)),
        (None, Some(conversation)) => Ok((Prompt::Chat(conversation), own)),
        _ => Err(ApiError::invalid("prompt", "or `messages` is required, but not both")),
    }
}

pub async fn tokenize(service: Service, body: Body<TokenizeRequest>) -> Result<Response> {
    let ((prompt, options), _claim) = body.read(translate).await?;
    let tokens = service.tokenize(prompt, options.add_special_tokens).await?;
    let large = tokens.len() > MANY_TOKENS;
    let write = move || {
        let names = || tokens.iter().map(|&id| service.token_name(id)).collect();
        reply::json(&Tokenized {
            count: tokens.len(),
            max_model_len: service.info().context_length,
            tokens: &tokens,
            token_strs: (options.return_token_strs == Some(true)).then(names),
        })
    };
    Ok(reply::offload_if(large, write).await)
}

#[derive(Deserialize, JsonSchema)]
#[schemars(example = json!({"tokens": [100, 101]}))]
pub struct DetokenizeRequest {
    #[schemars(required)]
    tokens: Option<Vec<u32>>,
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: String,
}

pub async fn detokenize(service: Service, body: Body<DetokenizeRequest>) -> Result<Response> {
    let (request, _claim) = body.read(|request, _| Ok(request)).await?;
    let tokens = required("tokens", request.tokens)?;
    let large = tokens.len() > MANY_TOKENS;
    let prompt = service.detokenize(tokens, request.skip_special_tokens == Some(true)).await?;
    Ok(reply::offload_if(large, || reply::json(&Detokenized { prompt })).await)
}
