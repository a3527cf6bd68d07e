//! A JSON object of a request, parsed group by group, with errors that name the field.

use std::cell::RefCell;
use std::collections::BTreeMap;

use russet_service::Claim;
use schemars::JsonSchema;
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Error as _, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::value::RawValue;

use crate::error::{ApiError, Result};

/// The fields that hold token ids, of which there may be more than of other values.
const ID_FIELDS: &[&str] = &["prompt", "input_ids", "tokens", "query", "items", "label_token_ids", "token_ids_logprob"];

/// Some fields of an object. The type that reads them also describes them in `/openapi.json`.
pub trait Fields: JsonSchema + Sized {
    fn read(object: &Object) -> Result<Self>;
}

impl<T: DeserializeOwned + JsonSchema> Fields for T {
    fn read(object: &Object) -> Result<Self> {
        serde_path_to_error::deserialize(object).map_err(|error| explain(object.path, &error))
    }
}

/// Declares a struct whose members are groups of [`Fields`] of one object. serde's `flatten` would buffer the whole
/// object, and lose the paths in errors.
macro_rules! groups {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$own:meta])* $member:ident: $group:ty,)* }) => {
        #[derive(schemars::JsonSchema)]
        $(#[$meta])*
        pub struct $name {
            $(#[serde(flatten)] $(#[$own])* $member: $group,)*
        }

        impl $crate::object::Fields for $name {
            fn read(object: &$crate::object::Object) -> $crate::error::Result<Self> {
                Ok(Self { $($member: $crate::object::Fields::read(object)?,)* })
            }
        }
    };
}
pub(crate) use groups;

/// An object whose values are still text. Of equal keys the last counts, as in Python and JavaScript.
pub struct Object<'a> {
    members: BTreeMap<String, Option<&'a RawValue>>,
    /// Where the object stands in the body: empty, or ending in a dot.
    path: &'static str,
    claim: &'a RefCell<Claim>,
}

impl<'a> Object<'a> {
    /// A request's whole body.
    pub fn body(bytes: &'a [u8], claim: &'a RefCell<Claim>) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| ApiError::malformed(&format!("is not UTF-8: {error}")))?;
        let text = text.trim_start_matches('\u{feff}');
        if !text.trim_start().starts_with('{') {
            return Err(ApiError::malformed("must be a JSON object"));
        }
        claim.borrow_mut().count_object(text, ID_FIELDS)?;
        Self::split(text, "", claim)
    }

    /// An object within this one. `path` ends in a dot.
    pub fn within(&self, path: &'static str, json: &'a str) -> Result<Self> {
        if !json.starts_with('{') {
            return Err(ApiError::invalid(path.trim_end_matches('.'), "must be an object"));
        }
        Self::split(json, path, self.claim)
    }

    fn split(text: &'a str, path: &'static str, claim: &'a RefCell<Claim>) -> Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(text);
        let members = serde_path_to_error::deserialize(&mut reader).map_err(|error| match field(path, &error) {
            field if field.is_empty() => ApiError::malformed(&format!("is not valid JSON: {}", error.inner())),
            field => ApiError::invalid(field, &format!("is malformed: {}", error.inner())),
        })?;
        reader.end().map_err(|error| ApiError::malformed(&format!("is not valid JSON: {error}")))?;
        Ok(Self { members, path, claim })
    }

    /// The text of a field that is present and not null.
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.members.get(name).copied().flatten()
    }

    /// Counts JSON that will be parsed besides the body: that in a string, or a copy.
    pub fn count(&self, field: &str, json: &str) -> Result<()> {
        Ok(self.claim.borrow_mut().count_json(field, json)?)
    }
}

/// Shows a struct its own fields alone, so that no value is read more often than it is needed.
impl<'de> Deserializer<'de> for &Object<'de> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        visitor.visit_map(MapDeserializer::new(names.iter().filter_map(|&name| Some((name, self.get(name)?)))))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> serde_json::Result<V::Value> {
        Err(serde_json::Error::custom("only a plain struct is a group of fields"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

type PathError = serde_path_to_error::Error<serde_json::Error>;

fn field(path: &str, error: &PathError) -> String {
    format!("{path}{}", shorten(error.path().to_string().trim_end_matches(['.', '?'])))
}

fn explain(path: &str, error: &PathError) -> ApiError {
    let verdict = if error.inner().is_data() { "wrong" } else { "malformed" };
    ApiError::invalid(field(path, error), &format!("is {verdict}: {}", plain(error.inner())))
}

/// serde's message, without Rust's type names or a position.
pub fn plain(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return shorten(message) };
    let expected = match expected {
        "i64" => "a whole number",
        "u32" => "a token id",
        "f64" => "a number",
        "a sequence" => "a list",
        "a map" => "an object",
        other if other.starts_with("struct ") => "an object",
        other => other,
    };
    format!("{}, expected {}", shorten(found), shorten(expected))
}

/// Bounds a client's text that an error quotes.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The value of a field that cannot be left out.
pub fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| ApiError::invalid(field, "is required"))
}
