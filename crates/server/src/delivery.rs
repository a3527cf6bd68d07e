//! Keeping a request's [`Delivery`] until its reply has been written to the socket.

use std::future::ready;

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::CONTENT_LENGTH;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use russet_service::Delivery;
use russet_service::limits::UNREAD_TIME;
use tokio::sync::mpsc;

/// How much of a large reply is handed to the connection at once.
const PIECE_BYTES: usize = 256 << 10;

/// hyper drops a body as soon as it has queued the last chunk, so the chunks are what must keep the delivery.
struct Chunk {
    bytes: Bytes,
    _delivery: Delivery,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn attach(response: Response, delivery: Delivery) -> Response {
    let ((mut head, body), owed) = (response.into_parts(), delivery.without_room());
    head.headers.extend(body.size_hint().exact().map(|length| (CONTENT_LENGTH, length.into())));
    let body = if delivery.keeps_room() { relay(body, delivery) } else { body };
    let mark =
        move |frame: Frame<Bytes>| frame.map_data(|bytes| Bytes::from_owner(Chunk { bytes, _delivery: owed.clone() }));
    Response::from_parts(head, Body::new(body.map_frame(mark)))
}

/// Moves `body` and its `room` to a task, which drops both if the client stops reading. What a connection has been
/// handed cannot be taken back, so it gets small copies.
fn relay(mut body: Body, room: impl Send + 'static) -> Body {
    let (sender, mut frames) = mpsc::channel(1);
    let task = tokio::spawn(async move {
        let _room = room;
        while let Some(frame) = tokio::select! { frame = body.frame() => frame, () = sender.closed() => None } {
            match frame?.into_data() {
                Ok(data) => {
                    for piece in data.chunks(PIECE_BYTES) {
                        sender.send_timeout(Frame::data(Bytes::copy_from_slice(piece)), UNREAD_TIME).await?;
                    }
                }
                Err(trailers) => sender.send_timeout(trailers, UNREAD_TIME).await?,
            }
        }
        Ok::<_, BoxError>(())
    });
    let failure = task.into_stream().filter_map(|ended| ready(ended.unwrap_or_else(|error| Err(error.into())).err()));
    let frames = stream::poll_fn(move |context| frames.poll_recv(context));
    Body::new(StreamBody::new(frames.map(Ok).chain(failure.map(Err))))
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_gets_everything() {
        let sent: Vec<u8> = std::iter::repeat_n(0..=250, PIECE_BYTES / 40).flatten().collect();
        let (mut body, mut received) = (relay(sent.clone().into(), ()), Vec::new());
        while let Some(frame) = body.frame().await {
            received.extend(frame.unwrap().into_data().unwrap());
            sleep(UNREAD_TIME / 2).await;
        }
        assert!(received == sent);
    }

    #[tokio::test(start_paused = true)]
    async fn an_unread_reply_gives_its_room_back_and_fails() {
        let ((room, given_back), start) = (oneshot::channel::<()>(), Instant::now());
        let body = relay(vec![0; 3 * PIECE_BYTES].into(), room);
        given_back.await.unwrap_err();
        assert_eq!(start.elapsed().as_secs(), UNREAD_TIME.as_secs());
        body.collect().await.unwrap_err();
    }

    #[tokio::test(start_paused = true)]
    async fn so_does_a_silent_one_as_soon_as_its_client_leaves() {
        let (room, given_back) = oneshot::channel::<()>();
        drop(relay(Body::from_stream(stream::pending::<std::io::Result<Bytes>>()), room));
        tokio::time::timeout(UNREAD_TIME / 2, given_back).await.unwrap().unwrap_err();
    }
}
