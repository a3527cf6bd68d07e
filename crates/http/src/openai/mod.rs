//! OpenAI's chat completions and completions.

mod extras;
mod logprobs;
mod messages;
mod request;
mod response;
mod stream;
mod usage;

use axum::response::Response;
use russet_service::{Generation, Service};

use crate::body::Body;
use crate::error::Result;
use crate::{render, reply, sse};
pub use messages::{Chat, WirePart, parts};
pub use request::tool_choice;
use request::{ChatRequest, CompletionRequest, Format};
pub use response::Reply;
use response::Writer;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Api {
    Chat,
    Completions,
}

pub async fn chat(service: Service, body: Body<ChatRequest>) -> Result<Response> {
    let (generation, format) = body.generate(&service, request::chat).await?;
    answer(service, generation, format).await
}

pub async fn render(service: Service, body: Body<ChatRequest>) -> Result<Response> {
    let ((request, _), _claim) = body.read(request::chat).await?;
    render::respond(&service, request).await
}

pub async fn completions(service: Service, body: Body<CompletionRequest>) -> Result<Response> {
    let limit = service.info().default_max_tokens;
    let (generation, format) = body.generate(&service, move |it, body| request::completions(it, body, limit)).await?;
    answer(service, generation, format).await
}

async fn answer(service: Service, generation: Generation, format: Format) -> Result<Response> {
    let writer = Writer::new(service, format, generation.id());
    if writer.format.stream {
        let chunks = stream::Chunks::new(writer, generation.choices());
        return Ok(sse::respond(generation, chunks));
    }
    Ok(reply::whole(generation.complete().await?, move |completion| reply::json(&writer.whole(completion))).await)
}
