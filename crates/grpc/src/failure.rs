//! Errors, as statuses.

use std::fmt::Display;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use russet_service::{Error, ErrorKind, Refusal, limits};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// A message may quote the request. Escaping can triple it, and clients drop a status whose headers pass 8 KiB.
const MESSAGE_BYTES: usize = 2 << 10;

/// How a call ends if not well.
pub struct Failure {
    pub status: Status,
    /// What an HTTP client would have had. It goes to the log, as an extension of the response.
    http_status: StatusCode,
}

impl Failure {
    /// gRPC's table of codes gives this one to a message that cannot be parsed.
    pub fn malformed(cause: impl Display) -> Self {
        Self::new(Code::Internal, StatusCode::BAD_REQUEST, format!("the request cannot be decoded: {cause}"))
    }

    pub fn compressed() -> Self {
        let cause = "this server takes no compressed messages; turn compression off";
        let mut failure = Self::new(Code::Unimplemented, StatusCode::UNSUPPORTED_MEDIA_TYPE, cause);
        failure.status.metadata_mut().insert("grpc-accept-encoding", MetadataValue::from_static("identity"));
        failure
    }

    pub fn unknown_method() -> Self {
        Self::new(Code::Unimplemented, StatusCode::NOT_FOUND, "there is no such method")
    }

    fn new(code: Code, http_status: StatusCode, cause: impl Display) -> Self {
        let message = cause.to_string();
        Self { status: Status::new(code, &message[..message.floor_char_boundary(MESSAGE_BYTES)]), http_status }
    }

    fn retried_after(mut self, wait: Option<Duration>) -> Self {
        if let Some(wait) = wait {
            // A channel's retry policy obeys the first.
            self.status.metadata_mut().insert("grpc-retry-pushback-ms", (wait.as_secs() * 1000).into());
            self.status.metadata_mut().insert("retry-after", wait.as_secs().into());
        }
        self
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (code, http_status) = match error.kind() {
            ErrorKind::Invalid | ErrorKind::TooLong => (Code::InvalidArgument, StatusCode::BAD_REQUEST),
            ErrorKind::Overloaded => (Code::ResourceExhausted, StatusCode::TOO_MANY_REQUESTS),
            ErrorKind::Timeout => (Code::DeadlineExceeded, StatusCode::GATEWAY_TIMEOUT),
            ErrorKind::Unavailable => (Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE),
            ErrorKind::Internal => (Code::Internal, StatusCode::INTERNAL_SERVER_ERROR),
        };
        Self::new(code, http_status, &error).retried_after(error.retry_after())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (code, http_status) = match refusal {
            Refusal::TooLarge(_) => (Code::OutOfRange, StatusCode::PAYLOAD_TOO_LARGE),
            Refusal::TooSlow => (Code::DeadlineExceeded, StatusCode::REQUEST_TIMEOUT),
            Refusal::Unreadable(_) => (Code::Cancelled, StatusCode::BAD_REQUEST),
            Refusal::Busy => (Code::ResourceExhausted, StatusCode::TOO_MANY_REQUESTS),
            Refusal::Excess { .. } => (Code::InvalidArgument, StatusCode::BAD_REQUEST),
        };
        Self::new(code, http_status, &refusal).retried_after((refusal == Refusal::Busy).then_some(limits::RETRY_AFTER))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.status.into_http();
        response.extensions_mut().insert(self.http_status);
        response
    }
}

#[cfg(test)]
mod tests {
    use russet_service::Field;

    use super::*;

    #[test]
    fn a_long_message_is_cut_to_fit_a_header() {
        let response = Failure::from(Error::invalid(Field::Stop, "é".repeat(9000))).into_response();
        let message = response.headers()["grpc-message"].to_str().unwrap();
        assert!(message.starts_with("%60stop%60") && message.len() < 7 << 10, "{message}");
    }
}
