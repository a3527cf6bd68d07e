//! Server-sent events: the loop that every streamed reply shares.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use russet_service::{Event, Generation};
use serde::Serialize;

use crate::error::ApiError;
use crate::reply::{MANY_LOGPROBS, offload_if};
use crate::routes::EVENTS;
use crate::written;

/// The longest silence, in the queue or in prefill. Clients that watch for stalls do not see SSE comments.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Events that are ready together go out in one write, until it has this many events or bytes. The next is prepared only
/// once the connection has room, so a client that reads slowly holds no more than that here.
const EVENTS_PER_WRITE: usize = 256;
const BYTES_PER_WRITE: usize = 64 << 10;
/// Copying more numbers than this, once written, takes long enough to be felt in other streams.
const MANY_REPEATED: usize = 64 << 10;

/// Events that are ready to be sent.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    is_unread: bool,
}

impl Frames {
    /// For a reply that is not streamed: nothing is written.
    pub fn unread() -> Self {
        Self { bytes: Vec::new(), is_unread: true }
    }

    pub fn push(&mut self, event: &impl Serialize) {
        self.bytes.reserve(320);
        self.bytes.extend_from_slice(b"data: ");
        written::write(&mut self.bytes, event);
        self.bytes.extend_from_slice(b"\n\n");
    }

    /// Also names the event by its `type`, which must be its first field.
    pub fn push_named(&mut self, event: &impl Serialize) {
        if self.is_unread {
            return;
        }
        let start = self.bytes.len();
        self.push(event);
        let name = self.bytes[start..].split(|&byte| byte == b'"').nth(3).unwrap_or_default();
        let line = [b"event: ", name, b"\n"].concat();
        self.bytes.splice(start..start, line);
    }
}

/// One API's spelling of a stream.
pub trait Encoder: Send + 'static {
    /// What follows the last event.
    const LAST_LINE: &str = "data: [DONE]\n\n";
    /// Whether each write repeats all earlier events.
    const IS_CUMULATIVE: bool = false;

    /// Takes the event that `generation` has just yielded.
    fn event(&mut self, generation: &Generation, event: Event, frames: &mut Frames);

    /// Writes an event that adds nothing to the reply.
    fn heartbeat(&mut self, generation: &Generation, frames: &mut Frames);

    /// No more events are ready. `complete` says that every choice has finished.
    fn flush(&mut self, generation: &Generation, complete: bool, frames: &mut Frames);

    /// Writes the event that ends a failed stream.
    fn fail(&mut self, _generation: &Generation, error: &ApiError, frames: &mut Frames) {
        frames.push(&error.openai());
    }
}

/// Streams `generation`. A client that leaves drops the body, and with it the generation, which cancels the work.
pub fn respond<E: Encoder>(generation: Generation, encoder: E) -> Response {
    let reply = Box::new(Reply { generation, encoder, frames: Frames::default(), repeated: 0 });
    let writes = stream::unfold(Some(reply), |reply| async {
        let (mut reply, open) = reply?.fill().await;
        let mut bytes = std::mem::take(&mut reply.frames.bytes);
        if !open {
            bytes.extend_from_slice(E::LAST_LINE.as_bytes());
        }
        Some((Ok::<_, Infallible>(bytes), open.then_some(reply)))
    });
    let headers =
        [(CONTENT_TYPE, EVENTS), (CACHE_CONTROL, "no-cache"), (HeaderName::from_static("x-accel-buffering"), "no")];
    (headers, Body::from_stream(writes)).into_response()
}

/// A stream under way. It moves to another thread for each long piece of writing.
struct Reply<E> {
    generation: Generation,
    encoder: E,
    frames: Frames,
    /// How many numbers of earlier events a write may repeat.
    repeated: usize,
}

impl<E: Encoder> Reply<E> {
    /// Waits until there is something to send. Returns whether more will follow.
    async fn fill(mut self: Box<Self>) -> (Box<Self>, bool) {
        let heartbeat = tokio::time::Instant::now() + HEARTBEAT;
        while self.frames.bytes.is_empty() {
            let Ok(mut next) = tokio::time::timeout_at(heartbeat, self.generation.next()).await else {
                return (self.write(0, E::heartbeat).await, true);
            };
            for remaining in (0..EVENTS_PER_WRITE).rev() {
                self = match next {
                    Some(Ok(event)) => {
                        let numbers = event.numbers();
                        self.write(numbers, |encoder, generation, frames| encoder.event(generation, event, frames))
                            .await
                    }
                    Some(Err(error)) => {
                        self = self.flush(false).await;
                        self.encoder.fail(&self.generation, &error.into(), &mut self.frames);
                        return (self, false);
                    }
                    None => return (self.flush(true).await, false),
                };
                let has_room = remaining > 0 && self.frames.bytes.len() < BYTES_PER_WRITE;
                let Some(ready) = has_room.then(|| self.generation.next().now_or_never()).flatten() else { break };
                next = ready;
            }
            self = self.flush(false).await;
        }
        (self, true)
    }

    async fn flush(self: Box<Self>, complete: bool) -> Box<Self> {
        self.write(0, move |encoder, generation, frames| encoder.flush(generation, complete, frames)).await
    }

    /// Does `work`, which writes out that many new `numbers`. Without any, it may repeat the earlier ones.
    async fn write(
        mut self: Box<Self>,
        numbers: usize,
        work: impl FnOnce(&mut E, &Generation, &mut Frames) + Send + 'static,
    ) -> Box<Self> {
        self.repeated += if E::IS_CUMULATIVE { numbers } else { 0 };
        let large = numbers > MANY_LOGPROBS || (numbers == 0 && self.repeated > MANY_REPEATED);
        offload_if(large, move || {
            work(&mut self.encoder, &self.generation, &mut self.frames);
            self
        })
        .await
    }
}
