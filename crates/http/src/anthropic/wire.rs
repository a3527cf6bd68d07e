//! The shapes of Anthropic's replies and events.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::AnthropicErrorDetails;
use crate::reply::PromptProgress;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Message")]
pub struct Reply {
    pub id: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub role: &'static str,
    pub model: String,
    pub content: Vec<OutputBlock>,
    #[serde(flatten)]
    pub stop: Stop,
    pub usage: MessageUsage,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Stop {
    pub stop_reason: Option<&'static str>,
    pub stop_sequence: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputBlock {
    Text { text: String },
    Thinking { thinking: String, signature: String },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

/// The three input fields sum to the prompt.
#[derive(Default, Serialize, JsonSchema)]
pub struct MessageUsage {
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingTokens,
}

#[derive(Default, Serialize, JsonSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

impl From<russet_service::Usage> for MessageUsage {
    fn from(usage: russet_service::Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: usage.reasoning_tokens },
        }
    }
}

/// The data of one event, which is named after its `type`.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "MessageEvent")]
pub enum Event<'a> {
    MessageStart {
        message: &'a Reply,
    },
    Ping {
        #[serde(skip_serializing_if = "Option::is_none")]
        prompt_progress: Option<PromptProgress>,
    },
    ContentBlockStart {
        index: usize,
        content_block: OutputBlock,
    },
    ContentBlockDelta {
        index: usize,
        delta: BlockDelta<'a>,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: &'a Stop,
        usage: &'a MessageUsage,
    },
    MessageStop,
    Error {
        error: AnthropicErrorDetails,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum BlockDelta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    pub input_tokens: usize,
}
