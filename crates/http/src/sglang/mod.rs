//! SGLang's native API.

mod request;
mod response;
mod score;
mod stream;
mod transcript;

use axum::response::Response;
use russet_service::Service;

use crate::body::Body;
use crate::error::Result;
use crate::{reply, sse};
use request::GenerateRequest;
use response::Writer;
pub use response::{Reply, Whole};
pub use score::{Scores, score};

pub async fn generate(service: Service, body: Body<GenerateRequest>) -> Result<Response> {
    let limit = service.info().default_max_tokens;
    let (generation, format) = body.generate(&service, move |it, body| request::translate(it, body, limit)).await?;
    let stream = format.stream;
    let writer = Writer::new(service, format, &generation);
    if stream {
        return Ok(sse::respond(generation, stream::Snapshots::new(writer)));
    }
    Ok(reply::whole(generation.complete().await?, move |completion| writer.whole(completion)).await)
}
