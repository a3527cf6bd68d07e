//! Errors, as statuses.

use std::fmt::Display;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use russet_service::{Error, ErrorKind, Refusal, limits};
use tonic::{Code, Status};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// A message may quote the request. Escaping can triple it, and clients drop a status whose headers pass 8 KiB.
const MESSAGE_BYTES: usize = 2 << 10;

/// How a call ends if not well.
pub struct Failure(pub Status);

impl Failure {
    /// gRPC's table of codes gives this one to a message that cannot be parsed.
    pub fn malformed(cause: impl Display) -> Self {
        Self(Status::internal(format!("the request cannot be decoded: {cause}")))
    }

    fn new(code: Code, cause: impl Display, retry_after: Option<Duration>) -> Self {
        let message = cause.to_string();
        let mut status = Status::new(code, &message[..message.floor_char_boundary(MESSAGE_BYTES)]);
        if let Some(wait) = retry_after {
            // A channel's retry policy obeys the first.
            status.metadata_mut().insert("grpc-retry-pushback-ms", (wait.as_secs() * 1000).into());
            status.metadata_mut().insert("retry-after", wait.as_secs().into());
        }
        Self(status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid | ErrorKind::TooLong => Code::InvalidArgument,
            ErrorKind::Overloaded => Code::ResourceExhausted,
            ErrorKind::Timeout => Code::DeadlineExceeded,
            ErrorKind::Unavailable => Code::Unavailable,
            ErrorKind::Internal => Code::Internal,
        };
        Self::new(code, &error, error.retry_after())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (code, retry_after) = match refusal {
            Refusal::TooLarge(_) => (Code::OutOfRange, None),
            Refusal::TooSlow => (Code::DeadlineExceeded, None),
            Refusal::Unreadable(_) => (Code::Cancelled, None),
            Refusal::Busy => (Code::ResourceExhausted, Some(limits::RETRY_AFTER)),
            Refusal::Excess { .. } => (Code::InvalidArgument, None),
        };
        Self::new(code, refusal, retry_after)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.into_http()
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
