//! Refusals, in each protocol's own shape.

use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use russet_grpc::tonic::{Code, Status};

pub enum Refusal {
    Key,
    Origin(String),
    Host(String),
}

impl Refusal {
    pub fn answer(self, request: Request) -> Response {
        let (status, grpc_code, code) = match self {
            Self::Key => (StatusCode::UNAUTHORIZED, Code::Unauthenticated, "invalid_api_key"),
            Self::Origin(_) => (StatusCode::FORBIDDEN, Code::PermissionDenied, "origin_not_allowed"),
            Self::Host(_) => (StatusCode::FORBIDDEN, Code::PermissionDenied, "host_not_allowed"),
        };
        if request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            let mut response = Status::new(grpc_code, self.message()).into_http();
            // For the log.
            response.extensions_mut().insert(status);
            return response;
        }
        let mut response = russet_http::refuse(request, status, code, self.message());
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }

    fn message(&self) -> String {
        const REMEDY: &str = "start it with --allowed-origins";
        match self {
            Self::Key => {
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`".into()
            }
            Self::Origin(origin) if origin.starts_with("null") || origin.starts_with("file:") => format!(
                "a page without an origin, such as a local file, may not use this server; {REMEDY} '*' to allow all pages"
            ),
            Self::Origin(origin) => {
                format!("pages from {origin:.300} may not use this server; to allow them, {REMEDY} {origin:.300}")
            }
            Self::Host(host) => format!(
                "this server does not answer to the name {host:.300}; use its IP address, or {REMEDY} http://{host:.300}"
            ),
        }
    }
}
