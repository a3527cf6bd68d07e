//! Gives each request, of either protocol, an id and a log line.

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use russet_service::RequestLog;

use crate::delivery;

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
    // A gRPC failure is sent with 200, and carries the status that HTTP would have given.
    log.set_status(response.extensions().get::<StatusCode>().unwrap_or(&response.status()).as_u16());
    if let Ok(id) = HeaderValue::try_from(log.id()) {
        response.headers_mut().insert(ID, id);
    }
    match log.take_delivery() {
        Some(delivery) => delivery::attach(response, delivery),
        None => response,
    }
}
