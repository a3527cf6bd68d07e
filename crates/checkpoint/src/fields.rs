//! JSON objects whose errors name the file and the key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{AtPath, Error, Result};

/// The most characters of a value in an error.
const QUOTED: usize = 160;
/// The product of three sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;

/// A JSON object within a file. A null value counts as absent, since that is how Python writes "unset".
#[derive(Clone, Debug)]
pub(crate) struct Fields {
    path: PathBuf,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    values: Map<String, Value>,
}

impl Fields {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).at(path)?;
        let values = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default().trim();
            Error::file(path, format!("not a JSON object: {error}: `{line:.80}`"))
        })?;
        Ok(Self { path: path.to_owned(), prefix: String::new(), values })
    }

    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    /// An error about the value of `key`.
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        let value = self.values.get(key).map_or_else(|| "missing".to_owned(), Value::to_string);
        let more = if value.chars().nth(QUOTED).is_some() { "…" } else { "" };
        Error::file(&self.path, format!("`{}{key}` is {value:.QUOTED$}{more}; {problem}", self.prefix))
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|error| self.error(key, error))).transpose()
    }

    /// The value of a `key` that has no default, as `read` finds it.
    pub fn require<T>(&self, key: &str, read: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.error(key, "it is required"))
    }

    /// A switch that is off unless it is stated.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A width, or a number of things that have weights.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.whole_number(key, MAX_SIZE)
    }

    /// A number of positions or pixels.
    pub fn length(&self, key: &str) -> Result<Option<usize>> {
        self.whole_number(key, u32::MAX as usize)
    }

    /// Python writes one that was computed as `32768.0`.
    pub fn whole_number(&self, key: &str, most: usize) -> Result<Option<usize>> {
        match self.get::<f64>(key) {
            Ok(None) => Ok(None),
            Ok(Some(number)) if number.fract() == 0.0 && (1.0..=most as f64).contains(&number) => {
                Ok(Some(number as usize))
            }
            _ => Err(self.error(key, format!("it must be a whole number from 1 to {most}"))),
        }
    }

    /// A finite number for which `is_valid` holds; `valid` says the same in words.
    pub fn number(&self, key: &str, valid: &str, is_valid: impl Fn(f32) -> bool) -> Result<Option<f32>> {
        match self.get::<f32>(key) {
            Ok(number) if number.is_none_or(|number| number.is_finite() && is_valid(number)) => Ok(number),
            _ => Err(self.error(key, format!("it must be a number {valid}"))),
        }
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.number(key, "above 0", |number| number > 0.0)
    }

    /// The object under `key`, unless it is absent or empty.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let values = self.get::<Map<_, _>>(key)?.filter(|values| !values.is_empty());
        Ok(values.map(|values| Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), values }))
    }

    /// The keys whose values are objects.
    pub fn object_keys(&self) -> impl Iterator<Item = &str> {
        self.values.iter().filter(|(_, value)| value.is_object()).map(|(key, _)| key.as_str())
    }

    /// These fields, with those of the object under `key` laid over them.
    pub fn overlaid(&self, key: &str) -> Result<Self> {
        let nested = self.object(key)?.into_iter().flat_map(|nested| nested.values);
        let mut merged = self.clone();
        merged.values.extend(nested.filter(|(_, value)| !value.is_null()));
        Ok(merged)
    }

    /// These fields, with `defaults` for the keys that are not even null.
    pub fn or(mut self, defaults: &Self) -> Self {
        for (key, value) in &defaults.values {
            self.values.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// Other values in the same place.
    pub fn with_values(&self, values: Map<String, Value>) -> Self {
        Self { path: self.path.clone(), prefix: self.prefix.clone(), values }
    }

    /// Refuses any value of `key` but the `supported` one.
    pub fn only<T: DeserializeOwned + PartialEq + Into<Value>>(&self, key: &str, supported: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(value) if value != supported => {
                Err(self.error(key, format!("only {} is supported", supported.into())))
            }
            _ => Ok(()),
        }
    }
}
