//! `/openapi.json`, derived from the types that read requests and write replies.

use std::sync::LazyLock;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::error::{self, AnthropicError, OpenAiError};
use crate::routes::{self, JSON, Route};

const ABOUT: &str = "An LLM inference server. It runs one model, so `model` may be anything. Unknown request fields are \
    tolerated; a known one that would change the output but is not implemented is refused by name. The schema of a \
    stream is that of the data of one event.";

/// What can go wrong with a request that has a body.
const POST_ERRORS: [(&str, &str); 7] = [
    ("400", "The request cannot be served as it is; the message names the field"),
    ("408", "The body arrived too slowly"),
    ("413", "The body is too large"),
    ("429", "The server is full; try again after `Retry-After`"),
    ("500", "A step of the model failed"),
    UNAVAILABLE,
    ("504", "The server's time limit passed"),
];
const UNAVAILABLE: (&str, &str) = ("503", "The server is shutting down, or its engine has stopped");
const UNAUTHORIZED: (&str, &str) = ("401", "The server has a key, and the request does not carry it");
const FORBIDDEN: (&str, &str) = ("403", "The request's origin or host is not allowed");

pub async fn serve() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| document().to_string());
    ([(CONTENT_TYPE, JSON)], DOCUMENT.as_str())
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut requests = settings.clone().for_deserialize().into_generator();
    let mut replies = settings.for_serialize().into_generator();
    let item = |route: Route| {
        let method = if route.body.is_some() { "post" } else { "get" };
        (route.path.replace('*', ""), json!({method: operation(&route, &mut requests, &mut replies)}))
    };
    let paths: Map<_, _> = routes::all().into_iter().map(item).collect();
    let mut schemas = requests.take_definitions(true);
    for (name, schema) in replies.take_definitions(true) {
        assert!(schemas.insert(name.clone(), schema).is_none(), "a request and a reply both have a type `{name}`");
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Russet", "version": env!("CARGO_PKG_VERSION"), "description": ABOUT},
        // The empty requirement is that of a server without a key.
        "security": [{"bearer": []}, {"apiKey": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "schemas": schemas,
        },
    })
}

fn operation(route: &Route, requests: &mut SchemaGenerator, replies: &mut SchemaGenerator) -> Value {
    let words = route.path.split(|character: char| !character.is_ascii_alphanumeric());
    let id = words.filter(|&word| !word.is_empty() && word != "v1").collect::<Vec<_>>().join("_");
    let mut operation = json!({"operationId": id, "summary": route.summary});
    if let Some((_, name)) = route.path.trim_end_matches('}').split_once("{*") {
        operation["parameters"] =
            json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string", "minLength": 1}}]);
    }
    if let Some(describe) = route.body {
        operation["requestBody"] = json!({"required": true, "content": {JSON: {"schema": describe(requests)}}});
    }
    if routes::is_open(route.path) {
        operation["security"] = json!([]);
    }
    operation["responses"] = responses(route, replies);
    operation
}

fn responses(route: &Route, replies: &mut SchemaGenerator) -> Value {
    let content = route.replies.iter().map(|(media, describe)| (*media, json!({"schema": describe(replies)})));
    let mut responses = json!({"200": {"description": "Success", "content": Value::from_iter(content)}});
    let shape = match error::is_anthropic(route.path) {
        true => replies.subschema_for::<AnthropicError>(),
        false => replies.subschema_for::<OpenAiError>(),
    };
    let own: &[_] = match route.path {
        "/health" => &[UNAVAILABLE],
        _ if route.body.is_some() => &POST_ERRORS,
        _ => &[],
    };
    for &(status, description) in
        own.iter().chain((!routes::is_open(route.path)).then_some(&UNAUTHORIZED)).chain([&FORBIDDEN])
    {
        responses[status] = json!({"description": description, "content": {JSON: {"schema": shape}}});
    }
    if let Some(full) = responses.get_mut("429") {
        full["headers"] =
            json!({"Retry-After": {"description": "Seconds", "required": true, "schema": {"type": "integer"}}});
    }
    responses.sort_all_objects();
    responses
}
