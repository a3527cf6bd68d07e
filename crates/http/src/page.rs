//! The page at `/`. Its files are compiled in from this crate's `page` folder, and hold nothing private.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::get;

/// The page may load only its own files and attached images, talk only to this server, and not be framed. Trusted
/// Types make every attempt to turn a string into markup an error.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

macro_rules! asset {
    ($name:literal, $media_type:expr) => {
        (concat!("/page/", $name), $media_type, include_str!(concat!("../page/", $name)))
    };
}

/// The path, media type and text of each file.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    asset!("apple.svg", "image/svg+xml"),
    asset!("chat.css", STYLE),
    asset!("plots.css", STYLE),
    asset!("theme.css", STYLE),
    asset!("alternatives.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("chat.js", SCRIPT),
    asset!("composer.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("main.js", SCRIPT),
    asset!("metrics.js", SCRIPT),
    asset!("plots.js", SCRIPT),
    asset!("reply.js", SCRIPT),
    asset!("tokens.js", SCRIPT),
];

/// A route for each file.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |routes, &(path, media_type, text)| {
        let headers = [
            (CONTENT_TYPE, media_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // So that the files of two versions never meet.
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get(move || async move { (headers, text) }))
    })
}
