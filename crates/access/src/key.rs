//! Comparing API keys.

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use ring::digest::{Digest, SHA256, digest};
use russet_config::ApiKey;
use subtle::ConstantTimeEq;

/// Digests are compared, so that the time taken tells neither the key's bytes nor its length.
pub struct Key(Digest);

impl Key {
    pub fn new(key: &ApiKey) -> Self {
        Self(digest(&SHA256, key.expose().as_bytes()))
    }

    /// Either header will do, since some clients fill the other with a placeholder.
    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let mut offered = values(AUTHORIZATION.as_str()).filter_map(bearer).chain(values("x-api-key"));
        offered.any(|key| digest(&SHA256, key.trim().as_bytes()).as_ref().ct_eq(self.0.as_ref()).into())
    }
}

fn bearer(authorization: &str) -> Option<&str> {
    let (scheme, key) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key)
}
