//! What a chat's message, or a delta of it, holds besides its text.

use russet_service::ToolCall;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Extras<'a> {
    /// The name that vLLM's clients read.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    /// The name that llama.cpp's and SGLang's clients read.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<WireCall<'a>>,
}

impl<'a> Extras<'a> {
    pub fn new(reasoning: &'a str, calls: &[WireCall<'a>]) -> Self {
        Self { reasoning, reasoning_content: reasoning, tool_calls: calls.to_vec() }
    }

    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.tool_calls.is_empty()
    }
}

/// A call, or a delta of one. Client libraries concatenate deltas, so the id, type and name are sent once.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[schemars(rename = "ToolCall")]
pub struct WireCall<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[schemars(rename = "ToolCallFunction")]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

impl<'a> WireCall<'a> {
    pub fn whole(ToolCall { id, name, arguments }: &'a ToolCall) -> Self {
        Self { index: None, id: Some(id), kind: Some("function"), function: Function { name: Some(name), arguments } }
    }

    pub fn start(index: usize, id: &'a str, name: &'a str) -> Self {
        let function = Function { name: Some(name), arguments: "" };
        Self { index: Some(index), id: Some(id), kind: Some("function"), function }
    }

    pub fn more(index: usize, arguments: &'a str) -> Self {
        Self { index: Some(index), id: None, kind: None, function: Function { name: None, arguments } }
    }
}
