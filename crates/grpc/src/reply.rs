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

/// The bytes of the message that `build` makes, which holds about that many `numbers`.
pub async fn encode<M: Message>(numbers: usize, build: impl FnOnce() -> M + Send + 'static) -> Vec<u8> {
    offload_if(numbers > MANY_NUMBERS, || build().encode_to_vec()).await
}

/// Replies with one such message.
pub async fn one<M: Message>(numbers: usize, build: impl FnOnce() -> M + Send + 'static) -> Response {
    many(stream::iter([Ok(encode(numbers, build).await)]))
}

/// tonic frames the messages, joins those that are ready together, and ends with the status.
pub fn many(encoded: impl Stream<Item = Result<Vec<u8>>> + Send + 'static) -> Response {
    let encoded = encoded.map_err(|failure| failure.status);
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
