//! Routes that describe the server.

use std::sync::LazyLock;

use axum::extract::State;
use axum::response::Response;
use russet_service::{ModelInfo, Service};
use schemars::JsonSchema;
use serde::Serialize;

use crate::error::ApiError;
use crate::reply;

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelList<'a> {
    object: &'static str,
    data: [ModelCard<'a>; 1],
}

#[derive(Serialize, JsonSchema)]
pub struct ModelCard<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The hub id or folder that the model came from.
    root: &'a str,
    parent: (),
    /// The most tokens in a prompt and its reply together.
    max_model_len: usize,
    capabilities: Capabilities<'a>,
}

#[derive(Serialize, JsonSchema)]
struct Capabilities<'a> {
    chat: bool,
    images: bool,
    /// What stands for an image in a raw prompt.
    image_placeholder: Option<&'a str>,
    drafters: &'a [String],
    tool_call_parser: Option<&'static str>,
    reasoning_parser: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenizerInfo<'a> {
    bos_token: Option<&'a str>,
    eos_token: Option<&'a str>,
    pad_token: Option<&'a str>,
    chat_template: Option<&'a str>,
    model_max_length: usize,
}

pub async fn health(State(service): State<Service>) -> Response {
    match service.health() {
        Ok(()) => reply::json(&Health { status: "ok" }),
        Err(error) => ApiError::from(error).at("/health"),
    }
}

pub async fn models(State(service): State<Service>) -> Response {
    reply::json(&ModelList { object: "list", data: [card(service.info())] })
}

/// As everywhere, any name means the one model.
pub async fn model(State(service): State<Service>) -> Response {
    reply::json(&card(service.info()))
}

fn card(info: &ModelInfo) -> ModelCard<'_> {
    static CREATED: LazyLock<u64> = LazyLock::new(reply::unix_seconds);
    ModelCard {
        id: &info.name,
        object: "model",
        created: *CREATED,
        owned_by: "russet",
        root: &info.source,
        parent: (),
        max_model_len: info.context_length,
        capabilities: Capabilities {
            chat: info.chat_template.is_some(),
            images: info.takes_images(),
            image_placeholder: info.image_placeholder.as_deref(),
            drafters: &info.drafters,
            tool_call_parser: info.tool_call_parser,
            reasoning_parser: info.reasoning_parser,
        },
    }
}

pub async fn tokenizer(State(service): State<Service>) -> Response {
    let info = service.info();
    reply::json(&TokenizerInfo {
        bos_token: info.bos_token.as_deref(),
        eos_token: info.eos_token.as_deref(),
        pad_token: info.pad_token.as_deref(),
        chat_template: info.chat_template.as_deref(),
        model_max_length: info.context_length,
    })
}
