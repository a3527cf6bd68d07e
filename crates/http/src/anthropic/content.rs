//! Messages and their content blocks.

use russet_service::{ImageSource, Message, Part, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::SIGNATURE;
use crate::error::{ApiError, Result};
use crate::input::TextOrList;
use crate::object::{required, shorten};
use crate::turns::Turns;

/// Claude Code starts its system prompt with this line. It differs in each request, and would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub type Blocks = TextOrList<Block>;

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "InputMessage")]
pub struct WireMessage {
    role: WireRole,
    content: Option<Blocks>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum WireRole {
    User,
    Assistant,
    System,
}

/// The fields of every type of block.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "InputBlock")]
pub struct Block {
    #[serde(rename = "type")]
    #[schemars(extend("enum" = [
        "text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference",
    ]))]
    kind: String,
    text: Option<String>,
    /// Of the type `base64` or `url` for an image, and `text` for a document.
    #[serde(default)]
    source: Value,
    title: Option<String>,
    context: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    content: Option<Blocks>,
    is_error: Option<bool>,
    tool_name: Option<String>,
}

pub fn messages(system: Option<Blocks>, messages: Vec<WireMessage>) -> Result<Vec<Message>> {
    let mut turns = Turns::default();
    add(&mut turns, Role::System, system, "system")?;
    for (index, WireMessage { role, content }) in messages.into_iter().enumerate() {
        let role = match role {
            WireRole::User => Role::User,
            WireRole::Assistant => Role::Assistant,
            WireRole::System => Role::System,
        };
        add(&mut turns, role, content, &format!("messages[{index}].content"))?;
    }
    Ok(turns.into_messages())
}

/// Each block with its path.
fn each(content: Option<Blocks>, path: &str) -> impl Iterator<Item = (Block, String)> {
    let blocks = match content {
        Some(TextOrList::Text(text)) => vec![Block { kind: "text".into(), text: Some(text), ..Block::default() }],
        Some(TextOrList::List(blocks)) => blocks,
        None => Vec::new(),
    };
    blocks.into_iter().enumerate().map(move |(index, block)| (block, format!("{path}[{index}]")))
}

fn add(turns: &mut Turns, role: Role, content: Option<Blocks>, path: &str) -> Result<()> {
    for (block, path) in each(content, path) {
        match (role, block.kind.as_str()) {
            (Role::System, "text") => {
                let text = required(&format!("{path}.text"), block.text)?;
                let header = text.strip_prefix(BILLING_HEADER);
                let text = header.map_or(&*text, |rest| rest.split_once('\n').unwrap_or_default().1);
                if !text.is_empty() {
                    turns.say(role, vec![Part::Text(text.into())]);
                }
            }
            (Role::Assistant, "thinking") => {
                let hidden = block.signature.as_deref().and_then(|signature| signature.strip_prefix(SIGNATURE));
                turns.reason(block.thinking.as_deref().filter(|text| !text.is_empty()).or(hidden).unwrap_or_default());
            }
            // Only the service that encrypted it could read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => turns.call(ToolCall {
                id: required(&format!("{path}.id"), block.id)?,
                name: required(&format!("{path}.name"), block.name)?,
                arguments: block.input.map(|input| input.to_string()).unwrap_or_default(),
            }),
            (Role::User, "tool_result") => {
                // Templates have no place for the flag.
                let mut shown = Vec::from_iter((block.is_error == Some(true)).then(|| Part::Text("Error:".into())));
                for (inner, path) in each(block.content, &format!("{path}.content")) {
                    shown.extend(parts(inner, &path)?);
                }
                turns.result(block.tool_use_id, shown);
            }
            _ => turns.say(role, parts(block, &path)?),
        }
    }
    Ok(())
}

fn parts(block: Block, path: &str) -> Result<Vec<Part>> {
    let source = |key: &str| required(&format!("{path}.source.{key}"), block.source[key].as_str());
    let refuse = |problem: &str| Err(ApiError::invalid(path, problem));
    let part = match (block.kind.as_str(), block.source["type"].as_str()) {
        ("text", _) => Part::Text(required(&format!("{path}.text"), block.text)?),
        ("tool_reference", _) => Part::Text(required(&format!("{path}.tool_name"), block.tool_name)?),
        ("image", Some("base64")) => Part::Image(ImageSource::Url(source("data")?.into())),
        ("image", Some("url")) => Part::Image(ImageSource::Url(source("url")?.trim().into())),
        ("image", _) => return refuse("must have a `source` of the type `base64` or `url`"),
        ("document", Some("text")) => {
            let texts = [block.title, block.context, Some(source("data")?.into())];
            return Ok(texts.into_iter().flatten().map(Part::Text).collect());
        }
        ("document", _) => {
            return refuse("is a document that is not plain text; send its text, or its pages as images");
        }
        (kind, _) => return refuse(&format!("has the type {:?}, which this server cannot read there", shorten(kind))),
    };
    Ok(vec![part])
}
