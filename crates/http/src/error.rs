//! Errors in OpenAI's shape, or in Anthropic's on its routes.

use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use russet_service::{Error, ErrorKind, Refusal, limits};
use schemars::JsonSchema;
use serde::Serialize;

use crate::object::shorten;
use crate::{body, reply};

pub type Result<T> = std::result::Result<T, ApiError>;

const TOO_LONG: &str = "context_length_exceeded";

/// A refusal or a failure, as a client sees it.
#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    param: Option<String>,
    message: String,
    retry_after: Option<Duration>,
}

/// The body of a reply, or the last event of a stream that has begun.
#[derive(Serialize, JsonSchema)]
pub struct OpenAiError<'a> {
    error: OpenAiErrorDetails<'a>,
}

#[derive(Serialize, JsonSchema)]
struct OpenAiErrorDetails<'a> {
    message: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    /// The field at fault.
    param: Option<&'a str>,
    code: &'static str,
    /// Whether the same request may work later.
    retryable: bool,
}

/// The body of a reply, or the last event of a stream that has begun.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum AnthropicError {
    Error { error: AnthropicErrorDetails },
}

#[derive(Serialize, JsonSchema)]
pub struct AnthropicErrorDetails {
    #[serde(rename = "type")]
    kind: &'static str,
    message: String,
}

/// Whether errors at `path` have Anthropic's shape. So have those of a base URL that is wrong.
pub fn is_anthropic(path: &str) -> bool {
    path.contains("/v1/messages")
}

impl ApiError {
    fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        Self { status, code, param: None, message, retry_after: None }
    }

    /// `problem` completes a sentence that starts with the field's name.
    pub fn invalid(field: impl Into<String>, problem: &str) -> Self {
        let field = field.into();
        let message = format!("`{field}` {problem}");
        Self { param: Some(field), ..Self::new(StatusCode::BAD_REQUEST, "invalid_value", message) }
    }

    /// `problem` completes a sentence about the whole body.
    pub fn malformed(problem: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the request body {problem}"))
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn openai(&self) -> OpenAiError<'_> {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let retryable = matches!(
            self.status,
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        );
        let (message, param, code) = (&*self.message, self.param.as_deref(), self.code);
        OpenAiError { error: OpenAiErrorDetails { message, kind, param, code, retryable } }
    }

    pub fn anthropic(&self) -> AnthropicErrorDetails {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => "timeout_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        // That shape has no code, so agents look for these words to know that they must shorten the conversation.
        let prefix = if self.code == TOO_LONG { "prompt is too long: " } else { "" };
        AnthropicErrorDetails { kind, message: format!("{prefix}{}", self.message) }
    }

    /// The reply, in the shape of the API at `path`.
    pub fn at(self, path: &str) -> Response {
        let body = match is_anthropic(path) {
            true => reply::json(&AnthropicError::Error { error: self.anthropic() }),
            false => reply::json(&self.openai()),
        };
        (self.status, self.retry_after.map(|wait| [(RETRY_AFTER, wait.as_secs())]), body).into_response()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid_value"),
            ErrorKind::TooLong => (StatusCode::BAD_REQUEST, TOO_LONG),
            ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "timeout"),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        let param = error.field().map(|field| field.name().into());
        Self { status, code, param, message: error.to_string(), retry_after: error.retry_after() }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let message = refusal.to_string();
        match refusal {
            Refusal::TooLarge(_) => Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message),
            Refusal::TooSlow => Self::new(StatusCode::REQUEST_TIMEOUT, "body_too_slow", message),
            Refusal::Unreadable(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_json", message),
            Refusal::Busy => Self {
                retry_after: Some(limits::RETRY_AFTER),
                ..Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
            },
            Refusal::Excess { field, problem } => Self::invalid(field, &problem),
        }
    }
}

/// Refuses `request` in the error shape of the API that it addresses, and discards its body.
pub fn refuse(request: Request, status: StatusCode, code: &'static str, message: String) -> Response {
    let response = ApiError::new(status, code, message).at(request.uri().path());
    body::discard(request.into_body().into_data_stream());
    response
}

pub async fn unknown_route(request: Request) -> Response {
    let hint = "OpenAI clients need a base URL that ends in /v1, and Anthropic clients one that does not";
    let message = format!("there is no route {} {}; {hint}", request.method(), shorten(request.uri().path()));
    refuse(request, StatusCode::NOT_FOUND, "unknown_route", message)
}

pub async fn wrong_method(request: Request) -> Response {
    let (path, method) = (shorten(request.uri().path()), request.method());
    let message = format!("{path} does not answer {method}; the Allow header lists what it does");
    refuse(request, StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
}
