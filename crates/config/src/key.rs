//! The one secret among the settings.

use std::fmt;

use serde::Deserialize;

/// An API key. Only [`expose`](Self::expose) reveals it.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct ApiKey(String);

impl ApiKey {
    /// The key, without the white space that files of secrets end in, and that HTTP would drop.
    pub fn expose(&self) -> &str {
        self.0.trim()
    }
}

impl From<&str> for ApiKey {
    fn from(key: &str) -> Self {
        Self(key.into())
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("ApiKey(hidden)")
    }
}
