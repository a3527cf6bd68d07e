//! Anthropic's Messages API.

mod content;
mod events;
mod request;
mod wire;

use axum::response::Response;
use russet_service::{Prompt, Service};

use crate::body::Body;
use crate::error::Result;
use crate::{blocks, reply};
use events::Events;
use request::{CountTokensRequest, MessagesRequest};
pub use wire::{Event, Reply, TokenCount};

/// Starts a thinking block's signature. If the client wants no thinking shown, the text follows, and so comes back.
const SIGNATURE: &str = "russet:";

pub async fn messages(service: Service, body: Body<MessagesRequest>) -> Result<Response> {
    let (generation, format) = body.generate(&service, request::translate).await?;
    let events = Events::new(service.info(), generation.id(), format.shows_thinking);
    blocks::respond(generation, events, format.stream).await
}

pub async fn count_tokens(service: Service, body: Body<CountTokensRequest>) -> Result<Response> {
    let (conversation, _claim) = body.read(request::conversation).await?;
    let tokens = service.tokenize(Prompt::Chat(conversation), None).await?;
    Ok(reply::json(&TokenCount { input_tokens: tokens.len() }))
}
