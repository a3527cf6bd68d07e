//! Who may use the server: one guard before every HTTP and gRPC route.
//!
//! It reads only a request's head. Web pages of other origins are refused unless `allowed_origins` lists them, and with
//! `api_key` set, every route but a few needs that key.

#![forbid(unsafe_code)]

mod cors;
mod key;
mod policy;
mod refusal;
mod sites;

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::ORIGIN;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use russet_config::Settings;

use policy::Policy;

/// A request extension: the server's own end of the connection. Without it, the strict rule for loopback applies.
#[derive(Clone, Copy, Debug)]
pub struct LocalAddress(pub IpAddr);

/// Puts the guard before all of `routes`, and before their fallback.
pub fn guard(routes: Router, settings: &Settings) -> Router {
    routes.layer(from_fn_with_state(Arc::new(Policy::new(settings)), check))
}

async fn check(State(policy): State<Arc<Policy>>, request: Request, next: Next) -> Response {
    let has_key = policy.has_key(&request);
    if let Err(refusal) = policy.check_site(&request, has_key) {
        return refusal.answer(request);
    }
    let origin = request.headers().get(ORIGIN).cloned();
    let response = match cors::preflight(&request) {
        Some(permission) => permission,
        None if has_key || policy.is_open(&request) => next.run(request).await,
        None => refusal::Refusal::Key.answer(request),
    };
    cors::share(response, origin)
}
