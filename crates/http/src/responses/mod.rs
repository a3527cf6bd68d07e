//! OpenAI's Responses API, without stored state.

mod echo;
mod events;
mod freeform;
mod items;
mod request;
mod tools;
mod wire;

use axum::response::Response;
use russet_service::{Service, limits};

use crate::body::Body;
use crate::error::Result;
use crate::{blocks, render};
use events::Events;
use request::ResponseRequest;
pub use wire::{Event, Reply};

pub async fn create(service: Service, body: Body<ResponseRequest>) -> Result<Response> {
    let limit = limits::prompt_bytes(service.info().context_length);
    let (generation, format) = body.generate(&service, move |it, body| request::translate(it, body, limit)).await?;
    let stream = format.stream;
    let events = Events::new(&service.info().name, generation.id(), format);
    blocks::respond(generation, events, stream).await
}

pub async fn render(service: Service, body: Body<ResponseRequest>) -> Result<Response> {
    let limit = limits::prompt_bytes(service.info().context_length);
    let ((request, _), _claim) = body.read(move |it, body| request::translate(it, body, limit)).await?;
    render::respond(&service, request).await
}
