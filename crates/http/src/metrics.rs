//! `/metrics`, for Prometheus.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use russet_service::Service;

pub async fn metrics(State(service): State<Service>) -> Response {
    ([(CONTENT_TYPE, Service::METRICS_TYPE)], service.metrics()).into_response()
}
