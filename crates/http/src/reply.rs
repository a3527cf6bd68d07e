//! What all replies share.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
pub use russet_service::offload_if;
use russet_service::{Completion, Progress};
use schemars::JsonSchema;
use serde::Serialize;

use crate::routes::JSON;
use crate::tokenize::MANY_TOKENS;
use crate::written;

/// Writing out more logprobs than this takes long enough to be felt in other streams.
pub const MANY_LOGPROBS: usize = 2048;

pub fn json(value: &impl Serialize) -> Response {
    let mut body = Vec::with_capacity(512);
    written::write(&mut body, value);
    ([(CONTENT_TYPE, JSON)], body).into_response()
}

/// Turns a completion into the unstreamed reply.
pub async fn whole(completion: Completion, write: impl FnOnce(&Completion) -> Response + Send + 'static) -> Response {
    let prompt_ids: usize = completion.choices.iter().map(|choice| choice.prompt_token_ids.len()).sum();
    offload_if(completion.numbers() > MANY_LOGPROBS || prompt_ids > MANY_TOKENS, move || write(&completion)).await
}

pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}

/// Prefill progress in llama.cpp's form.
#[derive(Serialize, JsonSchema)]
pub struct PromptProgress {
    total: usize,
    cache: usize,
    /// With the cached tokens.
    processed: usize,
    time_ms: u64,
}

impl From<Progress> for PromptProgress {
    fn from(Progress { total, cached, processed, elapsed }: Progress) -> Self {
        Self { total, cache: cached, processed, time_ms: elapsed.as_millis() as u64 }
    }
}
