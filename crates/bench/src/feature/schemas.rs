//! Schemas, tools and grammars. No reply can complete one within a benchmark's few tokens.

use russet_service::Tool;
use serde_json::{Map, Value, json};

use crate::workload::WORDS;

pub const REGEX: &str = r"([A-Z][a-z]+( [a-z]+){2,12}[,.] |\d{1,4}(\.\d\d)? |\w+@\w+\.(com|org) ){1000}";

/// A small programming language, in GBNF.
pub const GRAMMAR: &str = r#"
root ::= statement+
statement ::= name " = " sum "\n" | "print(" sum ")\n" | "if " sum " < " sum " {\n" statement+ "}\n"
sum ::= product ((" + " | " - ") product)*
product ::= value ((" * " | " / ") value)*
value ::= name | [0-9]+ | "\"" [^"\n]* "\"" | "(" sum ")" | name "(" (sum (", " sum)*)? ")"
name ::= [a-z_] [a-z0-9_]*
"#;

const RECORD_KINDS: usize = 20;
const RECORD_FIELDS: usize = 10;
const TOOL_FIELDS: usize = 4;

/// A list of records of many kinds: 200 fields in all. Each `version` is a schema of its own to compile.
pub fn large(version: u32) -> Value {
    let records: Vec<_> = (0..RECORD_KINDS).map(|kind| record(kind, RECORD_FIELDS)).collect();
    json!({"type": "array", "items": {"anyOf": records}, "minItems": 100, "title": format!("version {version}")})
}

pub fn tool((index, description): (usize, &str)) -> Tool {
    let verb = ["find", "update", "describe"][index % 3];
    Tool {
        name: format!("{verb}_{}", word(index)),
        description: Some(description.into()),
        parameters: Some(record(index, TOOL_FIELDS)),
        strict: None,
    }
}

/// An object whose first half is required.
fn record(kind: usize, fields: usize) -> Value {
    let properties: Map<_, _> = (kind..kind + fields).map(|index| (word(index).into(), field(index))).collect();
    let required: Vec<_> = properties.keys().take(fields / 2).collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn field(index: usize) -> Value {
    match index % 7 {
        0 => json!({"type": "string"}),
        1 => json!({"type": "integer", "minimum": 1, "maximum": 100 * index}),
        2 => json!({"enum": (index..index + 6).map(word).collect::<Vec<_>>()}),
        3 => json!({"type": "string", "maxLength": 20 + index}),
        4 => json!({"type": "string", "format": "date"}),
        5 => json!({"type": "array", "items": {"type": "number"}}),
        _ => json!({"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"}),
    }
}

fn word(index: usize) -> &'static str {
    WORDS[index % WORDS.len()]
}
