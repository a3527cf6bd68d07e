//! The token ids of a request that is not run. vllm-router asks for them, to find the replica that has its prefix.

use axum::response::Response;
use russet_service::{Request, Service};
use schemars::JsonSchema;
use serde::Serialize;

use crate::error::Result;
use crate::reply;
use crate::tokenize::MANY_TOKENS;

#[derive(Serialize, JsonSchema)]
pub struct Rendered {
    token_ids: Vec<u32>,
}

/// For the request of one conversation.
pub async fn respond(service: &Service, Request { mut prompts, params, .. }: Request) -> Result<Response> {
    let token_ids = service.tokenize(prompts.remove(0), params[0].add_special_tokens).await?;
    Ok(reply::offload_if(token_ids.len() > MANY_TOKENS, || reply::json(&Rendered { token_ids })).await)
}
