//! Building the one conversation type from any chat API's input.

use russet_service::{Content, Conversation, Effort, Error, Message, Part, Role, Tool, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Result;

/// The options for the chat template.
#[derive(Deserialize, JsonSchema)]
pub struct Rendering {
    add_generation_prompt: Option<bool>,
    /// Whether the reply continues the last message.
    continue_final_message: Option<bool>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<Map<String, Value>>,
    #[schemars(extend("enum" = EFFORTS))]
    reasoning_effort: Option<String>,
    reasoning: Option<ReasoningOptions>,
    thinking: Option<Thinking>,
}

#[derive(Deserialize, JsonSchema)]
struct ReasoningOptions {
    #[schemars(extend("enum" = EFFORTS))]
    effort: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    #[schemars(range(min = 0))]
    pub budget_tokens: Option<i64>,
    /// On Anthropic's route, `omitted` moves the text into the signature.
    pub display: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum ThinkingMode {
    Enabled,
    Adaptive,
    Disabled,
}

/// The spellings of [`Effort`], for schemas.
pub const EFFORTS: [Option<&str>; 8] =
    [None, Some("none"), Some("minimal"), Some("low"), Some("medium"), Some("high"), Some("xhigh"), Some("max")];

impl Rendering {
    /// `own` is the effort in an API's own field.
    pub fn conversation(self, messages: Vec<Message>, tools: Vec<Tool>, own: Option<Effort>) -> Result<Conversation> {
        let nested = effort("reasoning.effort", self.reasoning.and_then(|reasoning| reasoning.effort))?;
        let level = own.or(nested).or(effort("reasoning_effort", self.reasoning_effort)?);
        Ok(Conversation {
            messages,
            tools,
            reasoning_effort: match self.thinking.map(|thinking| thinking.mode) {
                Some(ThinkingMode::Disabled) => Some(Effort::None),
                Some(ThinkingMode::Enabled | ThinkingMode::Adaptive) => level.or(Some(Effort::Medium)),
                None => level,
            },
            add_generation_prompt: self.add_generation_prompt,
            continue_final_message: self.continue_final_message == Some(true),
            template_kwargs: self.chat_template_kwargs.unwrap_or_default(),
        })
    }
}

pub fn effort(field: &'static str, level: Option<String>) -> Result<Option<Effort>> {
    let parsed = level.map(|level| level.parse::<Effort>()).transpose();
    Ok(parsed.map_err(|error| Error::from(error).respelled(|_| Some(field)))?)
}

/// Gathers blocks or items into messages. What one role says in a row is one message.
#[derive(Default)]
pub struct Turns(Vec<(Message, Vec<Part>)>);

impl Turns {
    /// Starts a message, whoever spoke last.
    pub fn start(&mut self, role: Role, parts: Vec<Part>) {
        self.0.push((Message::new(role, ""), parts));
    }

    pub fn say(&mut self, role: Role, parts: Vec<Part>) {
        self.current(role).1.extend(parts);
    }

    pub fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            let reasoning = self.current(Role::Assistant).0.reasoning.get_or_insert_default();
            reasoning.extend([if reasoning.is_empty() { "" } else { "\n" }, text]);
        }
    }

    pub fn call(&mut self, call: ToolCall) {
        self.current(Role::Assistant).0.tool_calls.push(call);
    }

    pub fn result(&mut self, tool_call_id: Option<String>, parts: Vec<Part>) {
        self.0.push((Message { tool_call_id, ..Message::new(Role::Tool, "") }, parts));
    }

    /// Texts become one string, since these APIs' blocks are paragraphs and some templates would run them together.
    pub fn into_messages(self) -> Vec<Message> {
        let message = |(message, parts): (Message, Vec<Part>)| {
            let content = Content::Parts(parts);
            if content.images().next().is_some() {
                return Message { content, ..message };
            }
            Message { content: Content::Text(content.texts().collect::<Vec<_>>().join("\n")), ..message }
        };
        self.0.into_iter().map(message).collect()
    }

    fn current(&mut self, role: Role) -> &mut (Message, Vec<Part>) {
        if self.0.last().is_none_or(|(message, _)| message.role != role) {
            self.start(role, Vec::new());
        }
        self.0.last_mut().expect("a message was started")
    }
}
