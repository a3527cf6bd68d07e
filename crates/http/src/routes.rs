//! Every route of the APIs. The router and `/openapi.json` are both made from this table.

use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::{self, MethodRouter};
use russet_service::Service;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::body::Body;
use crate::error::{OpenAiError, Result};
use crate::object::Fields;
use crate::{anthropic, info, metrics, openai, openapi, render, responses, sglang, tokenize};

pub const JSON: &str = "application/json";
pub const EVENTS: &str = "text/event-stream";

/// Gives the schema of a type.
pub type Describe = fn(&mut SchemaGenerator) -> Schema;

pub struct Route {
    /// In axum's spelling.
    pub path: &'static str,
    pub summary: &'static str,
    pub handler: MethodRouter<Service>,
    /// What a POST takes.
    pub body: Option<Describe>,
    /// What success gives, by media type.
    pub replies: Vec<(&'static str, Describe)>,
}

/// Whether `path` answers without the server's key, for probes, scrapers and a browser's address bar. None of these
/// holds a client's text.
pub fn is_open(path: &str) -> bool {
    matches!(path, "/" | "/health" | "/metrics" | "/openapi.json") || path.starts_with("/page/")
}

pub fn all() -> Vec<Route> {
    vec![
        post("/v1/chat/completions", "Continue a conversation (OpenAI)", openai::chat)
            .gives::<openai::Reply>(JSON)
            .gives::<OrError<openai::Reply>>(EVENTS),
        post("/v1/completions", "Continue prompts (OpenAI)", openai::completions)
            .gives::<openai::Reply>(JSON)
            .gives::<OrError<openai::Reply>>(EVENTS),
        post("/v1/responses", "Create a response (OpenAI)", responses::create)
            .gives::<responses::Reply>(JSON)
            .gives::<responses::Event>(EVENTS),
        post("/v1/messages", "Create a message (Anthropic)", anthropic::messages)
            .gives::<anthropic::Reply>(JSON)
            .gives::<anthropic::Event>(EVENTS),
        post("/v1/messages/count_tokens", "Count a conversation's tokens (Anthropic)", anthropic::count_tokens)
            .gives::<anthropic::TokenCount>(JSON),
        post("/generate", "Continue prompts (SGLang)", sglang::generate)
            .gives::<sglang::Whole>(JSON)
            .gives::<OrError<sglang::Reply>>(EVENTS),
        post("/v1/score", "Score labels (SGLang)", sglang::score).gives::<sglang::Scores>(JSON),
        post("/tokenize", "Turn text or messages into tokens (vLLM)", tokenize::tokenize)
            .gives::<tokenize::Tokenized>(JSON),
        post("/v1/chat/completions/render", "Turn a chat request into tokens (vLLM)", openai::render)
            .gives::<render::Rendered>(JSON),
        post("/v1/responses/render", "Turn a response's request into tokens (vLLM)", responses::render)
            .gives::<render::Rendered>(JSON),
        post("/detokenize", "Turn tokens into text (vLLM)", tokenize::detokenize).gives::<tokenize::Detokenized>(JSON),
        get("/tokenizer_info", "Describe the tokenizer (vLLM)", routing::get(info::tokenizer))
            .gives::<info::TokenizerInfo>(JSON),
        get("/v1/models", "List the one model", routing::get(info::models)).gives::<info::ModelList>(JSON),
        get("/v1/models/{*name}", "Describe the model, under any name", routing::get(info::model))
            .gives::<info::ModelCard>(JSON),
        get("/health", "Tell whether requests are served", routing::get(info::health)).gives::<info::Health>(JSON),
        get("/metrics", "Report metrics under vLLM's names", routing::get(metrics::metrics))
            .gives::<String>("application/openmetrics-text"),
        get("/openapi.json", "Describe these routes", routing::get(openapi::serve))
            .gives::<serde_json::Map<String, serde_json::Value>>(JSON),
    ]
}

/// The data of one event. The last event's is `[DONE]`.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "it only describes")]
enum OrError<T> {
    Event(T),
    Error(OpenAiError<'static>),
}

fn post<T, F>(path: &'static str, summary: &'static str, answer: fn(Service, Body<T>) -> F) -> Route
where
    T: Fields + 'static,
    F: Future<Output = Result<Response>> + Send + 'static,
{
    let handler = routing::post(move |State(service): State<Service>, request: Request| async move {
        let answered = match Body::receive(&service, request).await {
            Ok(body) => answer(service, body).await,
            Err(error) => Err(error),
        };
        answered.unwrap_or_else(|error| error.at(path))
    });
    Route { body: Some(SchemaGenerator::subschema_for::<T>), ..get(path, summary, handler) }
}

fn get(path: &'static str, summary: &'static str, handler: MethodRouter<Service>) -> Route {
    Route { path, summary, handler, body: None, replies: Vec::new() }
}

impl Route {
    fn gives<T: JsonSchema>(mut self, media_type: &'static str) -> Self {
        self.replies.push((media_type, SchemaGenerator::subschema_for::<T>));
        self
    }
}
