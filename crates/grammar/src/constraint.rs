//! What a client can ask for, and its spelling in Lark.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::gbnf;

/// The most bytes in a constraint, with a schema written compactly.
pub const MAX_BYTES: usize = 256 << 10;

/// The texts that a reply may be.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// JSON that is valid under this schema.
    JsonSchema(Value),
    /// Any JSON object.
    JsonObject,
    /// A match of this regular expression, as a whole.
    Regex(String),
    /// One of these.
    Choice(Vec<String>),
    /// A sentence of this grammar, in GBNF if it starts with `name ::=`, and otherwise in Lark.
    Grammar(String),
}

/// Why a constraint cannot be used: the rest of a sentence that starts with the name of its field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct GrammarError(pub(crate) String);

impl Constraint {
    /// The same constraint as a Lark grammar.
    pub fn lark(&self) -> Result<String, GrammarError> {
        let (refuse, bytes) = (|problem: &str| Err(GrammarError(problem.into())), self.bytes());
        match self {
            _ if bytes > MAX_BYTES => refuse(&format!("has {bytes} bytes, but the limit is {MAX_BYTES}; shorten it")),
            Self::JsonSchema(Value::Bool(true)) => Self::JsonSchema(json!({})).lark(),
            Self::JsonSchema(schema @ Value::Object(_)) => Ok(format!("start: %json {}", laid_out(schema))),
            Self::JsonSchema(_) => refuse("must hold a JSON Schema, which is an object"),
            Self::JsonObject => Self::JsonSchema(json!({"type": "object"})).lark(),
            Self::Regex(source) | Self::Grammar(source) if source.is_empty() => refuse("is empty; leave it out"),
            // Small models find digits and letters of every script, which few who write `\d` or `\w` mean.
            Self::Regex(pattern) => Ok(format!("start: /{}/", regex_to_lark(pattern, "dws"))),
            Self::Choice(choices) if choices.is_empty() => refuse("has no choices; give at least one"),
            Self::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                Ok(format!("start: CHOICE\nCHOICE: {}", choices.join(" | ")))
            }
            Self::Grammar(source) if gbnf::is_gbnf(source) => {
                gbnf::to_lark(source).map_err(|cause| GrammarError(format!("is not valid GBNF: {cause}")))
            }
            Self::Grammar(source) => Ok(with_schemas_laid_out(source)),
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::JsonSchema(schema) => compact(schema).len(),
            Self::JsonObject => 0,
            Self::Regex(source) | Self::Grammar(source) => source.len(),
            Self::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        }
    }
}

/// `text` as a string in Lark.
pub(crate) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// Allows one space after each `,` and `:`, and no other whitespace. That leaves no choice from one value to the next.
fn laid_out(schema: &Value) -> String {
    const OPTIONS: &str = "x-guidance";
    let Value::Object(keywords) = schema else { return compact(schema) };
    let mut options = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    match keywords.get(OPTIONS) {
        Some(Value::Object(own)) => own.iter().for_each(|(name, value)| options[name] = value.clone()),
        Some(invalid) => options = invalid.clone(),
        None => {}
    }
    let others = keywords.iter().filter(|(name, _)| *name != OPTIONS);
    let others: String = others.map(|(name, value)| format!("{}:{},", json!(name), compact(value))).collect();
    format!("{{{others}\"{OPTIONS}\":{options}}}")
}

/// Several times as fast as `to_string`, which writes through a formatter.
fn compact(value: &Value) -> String {
    serde_json::to_string(value).expect("a value has only string keys")
}

fn with_schemas_laid_out(mut lark: &str) -> String {
    let mut result = String::new();
    while let Some((before, after)) = lark.split_once("%json") {
        result.extend([before, "%json"]);
        lark = after;
        if before.ends_with(|last: char| last.is_whitespace() || ":|([".contains(last)) {
            let mut values = serde_json::Deserializer::from_str(after).into_iter();
            // What is not JSON is left for the Lark parser to judge.
            let Some(Ok(schema)) = values.next() else { break };
            result += &format!(" {}", laid_out(&schema));
            lark = &after[values.byte_offset()..];
        }
    }
    result + lark
}
