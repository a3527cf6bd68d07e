//! Gives each request, of either protocol, an id and a log line.

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use russet_grpc::tonic::{Code, Status};
use russet_service::RequestLog;

const ID: HeaderName = HeaderName::from_static("x-request-id");

/// The outermost middleware, so that a request that any other refuses has its line too.
pub async fn record(request: Request, next: Next) -> Response {
    let (path, id) = (request.uri().path(), request.headers().get(ID).and_then(|id| id.to_str().ok()));
    let log = RequestLog::new(path, id);
    // gRPC's health and reflection services are in that package.
    if request.method() != Method::POST || path.starts_with("/grpc.") {
        log.mark_routine();
    }
    let mut response = log.scope(next.run(request)).await;
    log.set_status(match Status::from_header_map(response.headers()) {
        Some(status) => http_status(status.code()),
        None => response.status().as_u16(),
    });
    if let Ok(id) = HeaderValue::try_from(log.id()) {
        response.headers_mut().insert(ID, id);
    }
    response
}

/// The status that an HTTP client would have had.
fn http_status(code: Code) -> u16 {
    match code {
        Code::Ok => 200,
        Code::InvalidArgument | Code::OutOfRange => 400,
        Code::Unauthenticated => 401,
        Code::PermissionDenied => 403,
        Code::NotFound | Code::Unimplemented => 404,
        Code::ResourceExhausted => 429,
        Code::Unavailable => 503,
        Code::DeadlineExceeded => 504,
        _ => 500,
    }
}
