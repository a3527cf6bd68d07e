//! Russet's HTTP APIs: OpenAI's, with vLLM's and llama.cpp's extensions, Anthropic's and SGLang's.
//!
//! This crate only translates. Values are copied unchecked into [`russet_service`]'s requests, which it validates.

#![forbid(unsafe_code)]

mod anthropic;
mod blocks;
mod body;
mod constraint;
mod error;
mod images;
mod info;
mod input;
mod metrics;
mod object;
mod openai;
mod openapi;
mod page;
mod params;
mod render;
mod reply;
mod responses;
mod routes;
mod sglang;
mod sse;
mod tokenize;
mod turns;
mod unsupported;
mod written;

use axum::Router;
use russet_service::Service;

pub use error::refuse;
pub use routes::is_open;

/// Every route, with errors for all other paths and methods.
pub fn router(service: Service) -> Router {
    routes::all()
        .into_iter()
        .fold(page::routes(), |router, route| router.route(route.path, route.handler))
        .fallback(error::unknown_route)
        .method_not_allowed_fallback(error::wrong_method)
        .with_state(service)
}
