//! Chat templates, rendered as transformers renders them.

mod dialect;
mod engine;
mod joints;
mod json;
mod tools;

use std::borrow::Cow;
use std::path::Path;

use minijinja::Value;

use self::dialect::{Dialect, Turn};
use self::engine::Engine;
use self::joints::Joints;
use crate::spelling::{BREAK, Spellings};
use crate::{Conversation, Effort, LoadError, Message, RenderError, Role, Tokenizer, files};

/// Variables that a client's `template_kwargs` may not replace.
const RESERVED: [&str; 4] = ["messages", "tools", "add_generation_prompt", "continue_final_message"];

/// Marks the end of a message that is continued. A template that trims the message takes the space off it.
const CONTINUE_HERE: &str = "\u{fdd2}\u{fdd3} ";

/// A checkpoint's chat template.
pub struct ChatTemplate {
    source: String,
    engine: Engine,
    dialect: Dialect,
    joints: Joints,
    /// What renders a conversation with tools instead.
    for_tools: Option<Box<Self>>,
}

/// A prompt that remembers which of its spellings of special tokens were the client's, for
/// [`Tokenizer::encode_rendered`].
#[derive(Clone, Debug)]
pub struct Rendered(pub(crate) String);

impl Rendered {
    /// The prompt as text.
    pub fn text(&self) -> String {
        self.0.replace(BREAK, "")
    }
}

impl ChatTemplate {
    /// Reads the template from `chat_template.jinja`, `chat_template.json` or `tokenizer_config.json`, in that order.
    /// One named `tool_use` beside it renders the conversations that have tools.
    pub fn load(folder: &Path, tokenizer: &Tokenizer) -> Result<Option<Self>, LoadError> {
        let Some(source) = files::read_template(folder)? else { return Ok(None) };
        let invalid = |error| LoadError::new(folder, format!("the chat template is invalid: {error}"));
        // If that one is invalid, only tools are refused.
        let for_tools = files::read_tool_template(folder)?.and_then(|source| Self::new(source, tokenizer).ok());
        Ok(Some(Self { for_tools: for_tools.map(Box::new), ..Self::new(source, tokenizer).map_err(invalid)? }))
    }

    fn new(source: String, tokenizer: &Tokenizer) -> Result<Self, minijinja::Error> {
        let engine = Engine::new(&source, &tokenizer.named_tokens)?;
        let dialect = Dialect::probe(&engine, &tokenizer.spellings);
        let template = Self { source, engine, dialect, joints: Joints::default(), for_tools: None };
        Ok(Self { joints: Joints::probe(&template, tokenizer), ..template })
    }

    /// The template as the checkpoint has it.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The template that shows tools, and so the formats of calls and reasoning.
    pub fn tool_source(&self) -> &str {
        &self.for_tools.as_deref().unwrap_or(self).source
    }

    fn chosen_for(&self, conversation: &Conversation) -> &Self {
        self.for_tools.as_deref().filter(|_| !conversation.tools.is_empty()).unwrap_or(self)
    }

    /// The positions in `ids`, the prompt for `conversation`, at which a user's text or a reply is about to start, in
    /// ascending order. Another chat with the same instructions, an edited turn and the next turn part from it there.
    pub fn turn_starts(&self, conversation: &Conversation, ids: &[u32], tokenizer: &Tokenizer) -> Vec<usize> {
        self.chosen_for(conversation).joints.find(conversation, ids, tokenizer.vocabulary())
    }

    /// The prompt for a conversation, with the model's placeholder once for each image.
    pub fn render(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Rendered, RenderError> {
        let Conversation {
            messages,
            add_generation_prompt,
            continue_final_message,
            template_kwargs,
            tools,
            reasoning_effort,
        } = conversation;
        let Self { engine, dialect, .. } = self.chosen_for(conversation);
        let generation_prompt = add_generation_prompt.unwrap_or(!continue_final_message);
        if generation_prompt && *continue_final_message {
            return Err(RenderError::ContinueAndGenerate);
        }
        if let Some(name) = RESERVED.into_iter().find(|&name| template_kwargs.contains_key(name)) {
            return Err(RenderError::ReservedVariable(name));
        }
        if !dialect.tools.shows_tools {
            let is_about_tools = |message: &Message| message.role == Role::Tool || !message.tool_calls.is_empty();
            if !tools.is_empty() {
                return Err(RenderError::ToolsHidden);
            } else if messages.iter().any(is_about_tools) {
                return Err(RenderError::CallsHidden);
            }
        }
        let spellings = &tokenizer.spellings;
        let mut turns = dialect.adapt(messages, spellings);
        let last = turns.last_mut().ok_or(RenderError::NoMessages)?;
        let open = if *continue_final_message { Some(leave_open(last)?) } else { None };

        let messages = turns.into_iter().map(Turn::into_value).collect();
        let own = dialect.tools.tools(tools, spellings).into_iter();
        let own = own.chain(reasoning_effort.iter().copied().flat_map(effort_variables));
        let clients = template_kwargs.iter().map(|(name, value)| (name.as_str(), protected(value, spellings)));
        let variables = own.map(|(name, value)| (name as &str, value)).chain(clients);
        let text = engine.render(messages, generation_prompt, variables).map_err(|error| {
            let message = error.detail().map_or_else(|| error.kind().to_string().into(), Cow::Borrowed);
            RenderError::Template(message.replace(BREAK, "").chars().take(500).collect())
        })?;
        match open {
            Some(message) => cut_at_mark(text, &message).map(Rendered).ok_or(RenderError::FinalMessageHidden),
            None => Ok(Rendered(text)),
        }
    }
}

/// Templates have a switch, or three levels.
fn effort_variables(effort: Effort) -> [(&'static str, Value); 2] {
    let level = match effort {
        Effort::None | Effort::Minimal | Effort::Low => "low",
        Effort::Medium => "medium",
        Effort::High | Effort::Max => "high",
    };
    [("enable_thinking", (effort != Effort::None).into()), ("reasoning_effort", level.into())]
}

/// Marks the end of the turn, and returns the text before the mark.
fn leave_open(turn: &mut Turn) -> Result<String, RenderError> {
    let part = turn.parts.last_mut().and_then(Option::as_mut).ok_or(RenderError::FinalMessageHidden)?;
    let text = part.clone();
    part.push_str(CONTINUE_HERE);
    Ok(text)
}

fn cut_at_mark(mut text: String, message: &str) -> Option<String> {
    let mark = text.rfind(CONTINUE_HERE.trim_end()).filter(|_| text.contains(message.trim()))?;
    let was_trimmed = !text[mark..].starts_with(CONTINUE_HERE);
    text.truncate(if was_trimmed { text[..mark].trim_end().len() } else { mark });
    Some(text)
}

/// A client's JSON as a template's value, with every string protected.
fn protected(value: &serde_json::Value, spellings: &Spellings) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => Value::from(spellings.protect(text)),
        Json::Array(items) => items.iter().map(|item| protected(item, spellings)).collect(),
        Json::Object(entries) => {
            Value::from_pairs(entries.iter().map(|(key, item)| (spellings.protect(key), protected(item, spellings))))
        }
    }
}
