//! Fields that come in several forms.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use russet_service::{Prompt, limits};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::object::plain;

/// A value, or a list of such values. `DEPTH` is how many lists deep one value is.
#[derive(JsonSchema)]
#[schemars(untagged, inline, description = "")]
pub enum OneOrMany<T, const DEPTH: usize = 0> {
    One(T),
    Many(#[schemars(length(max = limits::PROMPTS))] Vec<T>),
}

/// A list of token ids, or a list of such lists.
pub type TokenLists = OneOrMany<Vec<u32>, 1>;

impl<T, const DEPTH: usize> OneOrMany<T, DEPTH> {
    pub fn is_many(&self) -> bool {
        matches!(self, Self::Many(_))
    }

    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::Many(values) => values,
        }
    }
}

/// How many lists open at the start of `json`, and what follows them.
fn opening_lists(json: &RawValue) -> (usize, Option<u8>) {
    let mut bytes = json.get().bytes().filter(|byte| !byte.is_ascii_whitespace());
    let depth = bytes.clone().take_while(|&byte| byte == b'[').count();
    (depth, bytes.nth(depth))
}

impl<T: DeserializeOwned, const DEPTH: usize> OneOrMany<T, DEPTH> {
    /// The first bytes decide the form, so an error is about the form that was meant, unlike an untagged enum's.
    fn parse<E: serde::de::Error>(json: &RawValue) -> Result<Self, E> {
        let parsed = if opening_lists(json).0 > DEPTH {
            serde_json::from_str(json.get()).map(Self::Many)
        } else {
            serde_json::from_str(json.get()).map(Self::One)
        };
        match parsed.map_err(|error| E::custom(plain(&error)))? {
            Self::Many(values) if values.len() > limits::PROMPTS => {
                Err(E::custom(format!("it has {} entries, and no list may exceed {}", values.len(), limits::PROMPTS)))
            }
            parsed => Ok(parsed),
        }
    }
}

impl<'de, T: DeserializeOwned, const DEPTH: usize> Deserialize<'de> for OneOrMany<T, DEPTH> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&RawValue>::deserialize(deserializer)?)
    }
}

/// A text, a list of token ids, or a list of either. `[]` holds no prompt.
pub struct Prompts(pub Vec<Prompt>);

impl JsonSchema for Prompts {
    fn schema_name() -> Cow<'static, str> {
        "Prompts".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [generator.subschema_for::<OneOrMany<String>>(), generator.subschema_for::<TokenLists>()]})
    }
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?;
        Ok(Self(match opening_lists(json) {
            (1, Some(b']')) => Vec::new(),
            (_, Some(b'"')) => OneOrMany::<String>::parse(json)?.into_vec().into_iter().map(Prompt::Text).collect(),
            (0, _) => return Err(D::Error::custom("it must be a string, a list of token ids, or a list of either")),
            _ => TokenLists::parse(json)?.into_vec().into_iter().map(Prompt::Tokens).collect(),
        }))
    }
}

/// A string, or a list of parts, blocks or items. Unlike with an untagged enum, an error keeps its path.
#[derive(JsonSchema)]
#[schemars(untagged, inline, description = "")]
pub enum TextOrList<T> {
    Text(String),
    List(Vec<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrListVisitor(PhantomData))
    }
}

struct TextOrListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrListVisitor<T> {
    type Value = TextOrList<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a list")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOrList::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(serde::de::value::SeqAccessDeserializer::new(list)).map(TextOrList::List)
    }
}
