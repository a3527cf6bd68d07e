//! Tells reasoning, answer and tool calls apart in a reply, as it is generated.
//!
//! A [`Scanner`] turns the output into characters and markers, and each format is a state machine that takes them one
//! at a time. So the result cannot depend on how the output was split, and no character is read twice. What may still
//! turn out to be a call is held back, and becomes text if it does not.

mod calls;
mod formats;
mod grammar;
mod harmony;
mod json;
mod json_calls;
mod marks;
mod output;
mod schema;
mod think;
mod xml;

use std::sync::Arc;

use self::calls::Calls;
pub use self::formats::{Formats, ReasoningFormat, ToolFormat};
pub use self::grammar::ReasoningBounds;
use self::harmony::Harmony;
use self::marks::{Atom, END_THINK, Scanner, THINK};
pub(crate) use self::output::Output;
pub use self::output::Piece;
use self::think::Think;
use crate::{Conversation, Rendered, Tool};

/// The part of a reply in which generation starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    /// The very start: the model may reason if it likes.
    #[default]
    Free,
    /// The prompt has opened the reasoning.
    Reasoning,
    /// The prompt has closed the reasoning, or begun the answer.
    Answer,
}

impl Opening {
    /// Where `prompt`, which was rendered from `conversation`, leaves the reply.
    pub fn of(conversation: &Conversation, prompt: &Rendered) -> Self {
        let continued = conversation.messages.last().filter(|_| conversation.continue_final_message);
        match continued.map(|message| message.content.texts().collect::<String>()) {
            Some(text) if text.trim_start().starts_with(THINK) && !text.contains(END_THINK) => Self::Reasoning,
            Some(_) => Self::Answer,
            None if prompt.0.trim_end().ends_with(THINK) => Self::Reasoning,
            None if prompt.0.trim_end().ends_with(END_THINK) => Self::Answer,
            None => Self::Free,
        }
    }
}

/// What a reply may hold. The default is plain text.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// How the model writes reasoning and calls.
    pub formats: Arc<Formats>,
    /// Where the prompt leaves off.
    pub opening: Opening,
    /// The tools that may be called. With none, what looks like a call is text.
    pub tools: Arc<[Tool]>,
    /// Whether the reply must be calls.
    pub must_call: bool,
    /// Whether it ends where a second call would start.
    pub single_call: bool,
    /// The Lark grammar that its answer must match.
    pub answer: Option<Arc<str>>,
}

impl Reply {
    /// Whether generation must follow [`grammar`](Self::grammar).
    pub fn is_constrained(&self) -> bool {
        self.must_call || self.answer.is_some() || self.tools.iter().any(Tool::is_strict)
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

/// The parser of one reply.
#[derive(Debug)]
pub(crate) struct Parser {
    scanner: Scanner,
    sections: Sections,
}

#[derive(Debug)]
enum Sections {
    /// Reasoning in tags, and then an answer with calls in it.
    Tagged(Think, Calls),
    Harmony(Harmony),
}

impl Parser {
    pub(crate) fn new(reply: Reply) -> Self {
        let scanner = Scanner::new(Arc::clone(&reply.formats));
        let sections = match reply.formats.is_harmony() {
            true => Sections::Harmony(Harmony::new(&reply)),
            false => Sections::Tagged(Think::new(&reply), Calls::new(reply)),
        };
        Self { scanner, sections }
    }

    pub(crate) fn is_marker(&self, token: u32) -> bool {
        self.scanner.is_marker(token)
    }

    /// Reads a token that [is a marker](Self::is_marker). A `hidden` one adds nothing where it turns out to be text.
    pub(crate) fn push_marker(&mut self, token: u32, hidden: bool, out: &mut Output) {
        self.scanner.token(token, hidden, |atom| self.sections.push(atom, out));
    }

    pub(crate) fn push(&mut self, text: &str, out: &mut Output) {
        self.scanner.text(text, |atom| self.sections.push(atom, out));
    }

    /// Releases all that is held back. A call that was `cut` short is left as it is.
    pub(crate) fn finish(&mut self, cut: bool, out: &mut Output) {
        self.scanner.flush(|atom| match &mut self.sections {
            Sections::Tagged(_, calls) if cut && calls.follows_call() => calls.push_fragment(atom, out),
            sections => sections.push(atom, out),
        });
        match &mut self.sections {
            Sections::Tagged(think, calls) => {
                think.finish(calls, out);
                calls.finish(cut, out);
            }
            Sections::Harmony(harmony) => harmony.finish(cut, out),
        }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        match &self.sections {
            Sections::Tagged(think, _) => think.is_reasoning(),
            Sections::Harmony(harmony) => harmony.is_reasoning(),
        }
    }
}

impl Sections {
    fn push(&mut self, atom: Atom, out: &mut Output) {
        match self {
            Self::Tagged(think, calls) => think.push(atom, calls, out),
            Self::Harmony(harmony) => harmony.push(atom, out),
        }
    }
}
