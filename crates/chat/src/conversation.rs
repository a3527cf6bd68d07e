//! A conversation, as every chat protocol reduces to it.

use std::str::FromStr;
use std::sync::Arc;

use serde_json::{Map, Value};

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Instructions for the model.
    System,
    /// OpenAI's newer name for instructions. It becomes `System` for a template that does not know it.
    Developer,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

impl Role {
    /// The name that protocols and templates use.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl FromStr for Role {
    type Err = crate::RenderError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let roles = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];
        let unknown = || crate::RenderError::UnknownRole(name.chars().take(40).collect());
        roles.into_iter().find(|role| role.name() == name).ok_or_else(unknown)
    }
}

/// What a message says. Missing or null content is empty text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// One string.
    Text(String),
    /// A list of parts. A template that only takes strings gets their texts joined by line breaks.
    Parts(Vec<Part>),
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

/// A piece of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text.
    Text(String),
    /// An image, for which the template writes the model's placeholder.
    Image(ImageSource),
}

/// An image as a client sent it.
#[derive(Clone, PartialEq, Eq)]
pub enum ImageSource {
    /// The contents of a file.
    File(Arc<[u8]>),
    /// A data URL, a file in bare base64, or an http(s) URL.
    Url(Arc<str>),
}

impl std::fmt::Debug for ImageSource {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(bytes) => write!(formatter, "File({} bytes)", bytes.len()),
            Self::Url(url) => write!(formatter, "Url({url:.80})"),
        }
    }
}

impl Content {
    /// The texts, of which a string has one.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.pieces().filter_map(Result::ok)
    }

    /// The images, in their order.
    pub fn images(&self) -> impl Iterator<Item = &ImageSource> {
        self.pieces().filter_map(Result::err)
    }

    /// Each text or, failing that, image.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Result<&str, &ImageSource>> {
        let (text, parts) = match self {
            Self::Text(text) => (Some(text.as_str()), &[][..]),
            Self::Parts(parts) => (None, &parts[..]),
        };
        text.map(Ok).into_iter().chain(parts.iter().map(|part| match part {
            Part::Text(text) => Ok(text.as_str()),
            Part::Image(image) => Err(image),
        }))
    }
}

/// One turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What is said.
    pub content: Content,
    /// The speaker's name, for templates that show it.
    pub name: Option<String>,
    /// What the model thought before it spoke. Its template decides whether that is shown again.
    pub reasoning: Option<String>,
    /// The calls that the model made.
    pub tool_calls: Vec<ToolCall>,
    /// The call of which this is the result.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn of plain text.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let content = Content::Text(text.into());
        Self { role, content, name: None, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }
}

/// A call to a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What its result names it by.
    pub id: String,
    /// The tool.
    pub name: String,
    /// A JSON object as text, unless the model wrote something else or was cut short.
    pub arguments: String,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// The JSON Schema of its arguments. Without one it takes none.
    pub parameters: Option<Value>,
    /// Whether a grammar holds the arguments to the schema even when no call is forced.
    pub strict: Option<bool>,
}

impl Tool {
    /// The most bytes in a name.
    pub const MAX_NAME_BYTES: usize = 256;

    /// Whether every format can write `text` as the name of a tool.
    pub fn is_name(text: &str) -> bool {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        (1..=Self::MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_allowed)
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.strict == Some(true)
    }
}

/// How much the model should reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the levels of OpenAI's `reasoning_effort`")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Max,
}

impl Effort {
    /// The name that protocols use.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Max => "max",
        }
    }
}

impl FromStr for Effort {
    type Err = crate::RenderError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let levels = [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::Max];
        let level = levels.into_iter().find(|level| level.name() == name).or((name == "xhigh").then_some(Self::Max));
        level.ok_or_else(|| crate::RenderError::UnknownEffort(name.chars().take(40).collect()))
    }
}

/// Messages, and how to render them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// At least one message.
    pub messages: Vec<Message>,
    /// The tools that the model is told of.
    pub tools: Vec<Tool>,
    /// Sets the template variables `enable_thinking` and `reasoning_effort`, unless `template_kwargs` does.
    pub reasoning_effort: Option<Effort>,
    /// Whether to open a turn for the model. By default, unless the final message is continued.
    pub add_generation_prompt: Option<bool>,
    /// Whether to leave the final message open, so that the model continues it.
    pub continue_final_message: bool,
    /// Further template variables, such as `enable_thinking`.
    pub template_kwargs: Map<String, Value>,
}

impl Conversation {
    /// A conversation that the model answers.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}
