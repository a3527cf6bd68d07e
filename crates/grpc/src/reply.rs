//! Sending a call's messages.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, TryStreamExt, stream};
use prost::Message;
use prost::bytes::BufMut;
use russet_service::offload_if;
use tonic::Status;
use tonic::codec::{EncodeBody, EncodeBuf, Encoder, SingleMessageCompressionOverride};

use crate::failure::Result;

/// Encoding more numbers than this takes long enough to be felt in other streams.
const MANY_NUMBERS: usize = 16 << 10;

/// Replies with the message that `build` makes, which holds about that many `numbers`.
pub async fn one<M: Message>(numbers: usize, build: impl FnOnce() -> M + Send + 'static) -> Response {
    let encoded = offload_if(numbers > MANY_NUMBERS, || build().encode_to_vec()).await;
    send(stream::iter([Ok(encoded)]))
}

pub fn many(messages: impl Stream<Item = Result<impl Message>> + Send + 'static) -> Response {
    send(messages.map_ok(|message| message.encode_to_vec()))
}

/// tonic frames the messages, joins those that are ready together, and ends with the status.
fn send(encoded: impl Stream<Item = Result<Vec<u8>>> + Send + 'static) -> Response {
    let encoded = encoded.map_err(|failure| failure.0);
    let body = EncodeBody::new_server(Verbatim, encoded, None, SingleMessageCompressionOverride::default(), None);
    ([(CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE)], Body::new(body)).into_response()
}

struct Verbatim;

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}
