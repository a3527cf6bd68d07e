//! The shapes of a response and of its events.

use russet_service::Usage;
use schemars::JsonSchema;
use serde::Serialize;

use super::echo::Echo;
use crate::reply::PromptProgress;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Response")]
pub struct Reply<'a> {
    #[serde(flatten)]
    pub state: &'a State,
    #[serde(flatten)]
    pub echo: &'a Echo,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct State {
    pub id: String,
    pub object: &'static str,
    pub created_at: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed_at: Option<u64>,
    pub model: String,
    pub status: Status,
    pub output: Vec<OutputItem>,
    pub usage: Option<ResponseUsage>,
    pub error: Option<ResponseError>,
    pub incomplete_details: Option<IncompleteDetails>,
    pub store: bool,
    pub previous_response_id: (),
    pub truncation: &'static str,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseError {
    pub code: &'static str,
    pub message: String,
}

#[derive(Serialize, JsonSchema)]
pub struct IncompleteDetails {
    pub reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct OutputItem {
    #[serde(flatten)]
    pub content: ItemContent,
    pub id: String,
    pub status: Status,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemContent {
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    Reasoning {
        summary: Empty,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        callee: Callee,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        callee: Callee,
        input: String,
    },
}

#[derive(Serialize, JsonSchema)]
pub struct Callee {
    pub call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    OutputText { text: String, annotations: Empty, logprobs: Empty },
    ReasoningText { text: String },
}

/// A list that the protocol requires, and that this server never fills.
type Empty = [(); 0];

#[derive(Serialize, JsonSchema)]
pub struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.total_tokens(),
        }
    }
}

/// The data of one event, which is named after its `type`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseEvent")]
pub struct Event<'a> {
    #[serde(flatten)]
    pub news: News<'a>,
    pub sequence_number: usize,
    /// The item that the event is about, if any.
    #[serde(flatten)]
    pub place: Option<Place<'a>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Place<'a> {
    pub output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum News<'a> {
    #[serde(rename = "response.created")]
    Created { response: Reply<'a> },
    /// Also the heartbeat, so its `response` leaves out the instructions, tools, `text` and metadata.
    #[serde(rename = "response.in_progress")]
    InProgress {
        response: Reply<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        prompt_progress: Option<PromptProgress>,
    },
    #[serde(rename = "response.completed")]
    Completed { response: Reply<'a> },
    #[serde(rename = "response.incomplete")]
    Incomplete { response: Reply<'a> },
    #[serde(rename = "response.failed")]
    Failed { response: Reply<'a> },
    #[serde(rename = "response.output_item.added")]
    ItemAdded { item: &'a OutputItem },
    #[serde(rename = "response.output_item.done")]
    ItemDone { item: &'a OutputItem },
    #[serde(rename = "response.content_part.added")]
    PartAdded { part: &'a OutputPart },
    #[serde(rename = "response.content_part.done")]
    PartDone { part: &'a OutputPart },
    #[serde(rename = "response.output_text.delta")]
    TextDelta { delta: &'a str, logprobs: Empty },
    #[serde(rename = "response.output_text.done")]
    TextDone { text: &'a str, logprobs: Empty },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { delta: &'a str },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { text: &'a str },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { delta: &'a str },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { name: &'a str, arguments: &'a str },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    InputDelta { delta: &'a str },
    #[serde(rename = "response.custom_tool_call_input.done")]
    InputDone { input: &'a str },
}
