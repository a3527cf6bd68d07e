//! Structured output, as OpenAI, Anthropic, vLLM, SGLang and llama.cpp spell it.

use russet_service::Constraint;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::object::{Object, shorten};

/// A constraint, and the field in which it came.
pub type Given = (&'static str, Constraint);

#[derive(Deserialize, JsonSchema)]
pub struct Constraints {
    response_format: Option<OutputFormat>,
    structured_outputs: Option<StructuredOutputs>,
    /// A JSON Schema, or a string that holds one.
    json_schema: Option<Value>,
    regex: Option<String>,
    /// A grammar, as `grammar`.
    ebnf: Option<String>,
    /// A grammar in GBNF or Lark.
    grammar: Option<String>,
}

/// One of these.
#[derive(Default, Deserialize, JsonSchema)]
struct StructuredOutputs {
    /// A JSON Schema, or a string that holds one.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// A `type`, with a JSON Schema either beside it or, as in chat completions, within `json_schema`.
#[derive(Deserialize, JsonSchema)]
pub struct OutputFormat {
    #[serde(rename = "type")]
    #[schemars(extend("enum" = ["text", "json_object", "json_schema", null]))]
    kind: Option<String>,
    schema: Option<Value>,
    json_schema: Option<NamedSchema>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

impl Constraints {
    /// The one constraint in `object`. `own` is what an API has found in fields that only it knows.
    pub fn only(self, object: &Object, own: impl IntoIterator<Item = Given>) -> Result<Option<Given>> {
        let vllm = self.structured_outputs.unwrap_or_default();
        let is_set = |(_, value): &(_, &Value)| !matches!(value, Value::Null | Value::Bool(false));
        if let Some((key, _)) = vllm.rest.iter().find(is_set) {
            let problem = "is not supported; use `json`, `json_object`, `regex`, `choice` or `grammar`";
            return Err(ApiError::invalid(format!("structured_outputs.{}", shorten(key)), problem));
        }
        // Routers fill in what a request leaves out.
        let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
        let plain = [
            ("structured_outputs.json_object", (vllm.json_object == Some(true)).then_some(Constraint::JsonObject)),
            ("structured_outputs.regex", vllm.regex.map(Constraint::Regex)),
            ("structured_outputs.choice", vllm.choice.map(Constraint::Choice)),
            ("structured_outputs.grammar", vllm.grammar.map(Constraint::Grammar)),
            ("regex", filled(self.regex).map(Constraint::Regex)),
            ("ebnf", filled(self.ebnf).map(Constraint::Grammar)),
            ("grammar", filled(self.grammar).map(Constraint::Grammar)),
        ];
        let schemas = [
            format(object, "response_format", self.response_format)?,
            schema(object, "structured_outputs.json", vllm.json)?,
            schema(object, "json_schema", self.json_schema.filter(|schema| schema != ""))?,
        ];
        let plain = plain.into_iter().filter_map(|(field, constraint)| Some((field, constraint?)));
        let mut given = own.into_iter().chain(schemas.into_iter().flatten()).chain(plain);
        match (given.next(), given.next()) {
            (Some((first, _)), Some((second, _))) => {
                Err(ApiError::invalid(second, &format!("cannot be combined with `{first}`; leave one of them out")))
            }
            (only, _) => Ok(only),
        }
    }
}

/// The constraint that `field` of `object` asks for.
pub fn format(object: &Object, field: &'static str, format: Option<OutputFormat>) -> Result<Option<Given>> {
    let Some(OutputFormat { kind, schema: beside, json_schema, rest }) = format else { return Ok(None) };
    match (kind.as_deref(), json_schema.and_then(|named| named.schema).or(beside)) {
        (Some("text"), _) => Ok(None),
        (None, None) if rest.is_empty() => Ok(None),
        (Some("json_object"), None) => Ok(Some((field, Constraint::JsonObject))),
        (Some("json_schema"), None) => Err(ApiError::invalid(field, "has the type `json_schema`, but no `schema`")),
        (Some("json_schema" | "json_object"), given) => schema(object, field, given),
        _ => Err(ApiError::invalid(field, "must have the type `text`, `json_object` or `json_schema`")),
    }
}

/// A schema, or a string that holds one.
fn schema(object: &Object, field: &'static str, schema: Option<Value>) -> Result<Option<Given>> {
    let schema = match schema {
        Some(Value::String(text)) => {
            object.count(field, &text)?;
            let invalid = |error| ApiError::invalid(field, &format!("holds a schema that is not valid JSON: {error}"));
            serde_json::from_str(&text).map_err(invalid)?
        }
        Some(schema) => schema,
        None => return Ok(None),
    };
    Ok(Some((field, Constraint::JsonSchema(schema))))
}
