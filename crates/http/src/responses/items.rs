//! Input items.

use russet_service::{Error, Field, Message, Part, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;

use super::freeform;
use super::tools::full_name;
use crate::error::{ApiError, Result};
use crate::input::TextOrList;
use crate::object::{required, shorten};
use crate::openai::{WirePart, parts};
use crate::turns::Turns;

/// The fields of every type of item.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "InputItem")]
pub struct Item {
    #[serde(rename = "type")]
    #[schemars(extend("enum" = [
        null, "message", "reasoning", "function_call", "function_call_output", "custom_tool_call",
        "custom_tool_call_output",
    ]))]
    kind: Option<String>,
    #[schemars(extend("enum" = [null, "system", "developer", "user", "assistant"]))]
    role: Option<String>,
    content: Option<TextOrList<WirePart>>,
    summary: Option<TextOrList<WirePart>>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: Option<TextOrList<WirePart>>,
}

pub fn messages(instructions: Option<String>, input: TextOrList<Item>) -> Result<Vec<Message>> {
    let mut turns = Turns::default();
    if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
        turns.start(Role::System, vec![Part::Text(instructions)]);
    }
    match input {
        TextOrList::Text(text) => turns.start(Role::User, vec![Part::Text(text)]),
        TextOrList::List(items) => {
            for (index, item) in items.into_iter().enumerate() {
                add(&mut turns, item, &format!("input[{index}]"))?;
            }
        }
    }
    Ok(turns.into_messages())
}

fn add(turns: &mut Turns, item: Item, path: &str) -> Result<()> {
    let field = |name: &str| format!("{path}.{name}");
    match item.kind.as_deref().unwrap_or("message") {
        "message" => {
            let role = required(&field("role"), item.role)?.parse::<Role>();
            let role = role.map_err(|error| Error::invalid(Field::Other("input"), error.to_string()))?;
            let parts = parts(item.content, &field("content"))?;
            if matches!(role, Role::Assistant | Role::User) { turns.say(role, parts) } else { turns.start(role, parts) }
        }
        "reasoning" => {
            let full = texts(item.content);
            let known = if full.is_empty() { texts(item.summary) } else { full };
            known.iter().for_each(|text| turns.reason(text));
        }
        "function_call" | "custom_tool_call" => turns.call(ToolCall {
            id: required(&field("call_id"), item.call_id)?,
            name: full_name(item.namespace.as_deref(), &required(&field("name"), item.name)?),
            arguments: item.arguments.or(item.input.as_deref().map(freeform::arguments)).unwrap_or_default(),
        }),
        "function_call_output" | "custom_tool_call_output" => {
            turns.result(item.call_id, parts(item.output, &field("output"))?)
        }
        "item_reference" => {
            return Err(ApiError::invalid(path, "refers to a stored item, but this server stores none; send the item"));
        }
        kind => {
            let problem = format!("has the type {:?}, which this server cannot read; leave it out", shorten(kind));
            return Err(ApiError::invalid(path, &problem));
        }
    }
    Ok(())
}

fn texts(content: Option<TextOrList<WirePart>>) -> Vec<String> {
    match content {
        Some(TextOrList::Text(text)) => vec![text],
        Some(TextOrList::List(parts)) => parts.into_iter().filter_map(|part| part.text).collect(),
        None => Vec::new(),
    }
}
