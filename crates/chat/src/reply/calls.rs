//! An answer with calls in it: what all formats but Harmony have in common.

use std::fmt::Debug;

use super::json_calls::{Hermes, Llama, Mistral};
use super::marks::{Atom, CALL, FUNCTION, PYTHON_TAG, TOOL_CALLS};
use super::xml::Xml;
use super::{Output, Piece, Reply, ToolFormat};

/// What a [`Syntax`] makes of an atom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It fits, but may yet turn out to be text.
    Unsure,
    /// It and all before it belong to a call that has been reported.
    Taken,
    /// The same, and the call is over.
    Done,
    /// It does not fit. What was unsure is text, and the atom is read again outside a call.
    Rejected,
}

/// The state machine of one format, from its opening marker on.
pub(super) trait Syntax: Debug + Send + Sync {
    fn push(&mut self, atom: Atom, reply: &Reply, out: &mut Output) -> Step;

    /// Called when the call ends without being [`Step::Done`].
    fn abandon(&mut self, _cut: bool, _out: &mut Output) {}
}

#[derive(Debug)]
pub(super) struct Calls {
    reply: Reply,
    syntax: Option<Box<dyn Syntax>>,
    /// White space and atoms that are [`Step::Unsure`].
    held: String,
    last: Last,
}

/// The last thing that was reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Last {
    Nothing,
    Text,
    Call,
}

impl Calls {
    pub(super) fn new(reply: Reply) -> Self {
        Self { reply, syntax: None, held: String::new(), last: Last::Nothing }
    }

    pub(super) fn push(&mut self, atom: Atom, out: &mut Output) {
        if self.reply.tools.is_empty() {
            return out.text(atom.chars());
        }
        if self.syntax.is_some() && self.step(atom, out) {
            return;
        }
        self.syntax = self.opened_by(atom);
        if self.syntax.is_none() || !self.step(atom, out) {
            self.held.extend(atom.chars());
            if !self.is_gap(atom) {
                self.release(out);
            }
        }
    }

    /// Whether nothing but a call has been reported since the last text.
    pub(super) fn follows_call(&self) -> bool {
        self.last == Last::Call
    }

    /// Takes part of a marker that was cut short. It is dropped, unless it can continue the open call's arguments.
    pub(super) fn push_fragment(&mut self, atom: Atom, out: &mut Output) {
        if let Some(syntax) = self.syntax.as_mut().filter(|_| self.held.is_empty()) {
            syntax.push(atom, &self.reply, out);
        }
    }

    /// Ends the open call, if there is one, and releases what is held, unless it only trails a call.
    pub(super) fn finish(&mut self, cut: bool, out: &mut Output) {
        if let Some(mut syntax) = self.syntax.take() {
            syntax.abandon(cut, out);
        }
        if self.last != Last::Call || !self.held.chars().all(|held| self.is_gap(Atom::Char(held))) {
            self.release(out);
        }
        self.held.clear();
    }

    /// Gives `atom` to the open call, and returns whether it was used.
    fn step(&mut self, atom: Atom, out: &mut Output) -> bool {
        let Some(syntax) = &mut self.syntax else { return false };
        let step = syntax.push(atom, &self.reply, out);
        match step {
            Step::Unsure => self.held.extend(atom.chars()),
            Step::Taken | Step::Done => {
                self.held.clear();
                self.last = Last::Call;
                self.syntax.take_if(|_| step == Step::Done);
            }
            Step::Rejected => self.finish(false, out),
        }
        step != Step::Rejected
    }

    fn opened_by(&self, atom: Atom) -> Option<Box<dyn Syntax>> {
        Some(match (self.reply.formats.tools()?, atom) {
            (ToolFormat::Hermes, Atom::Mark(CALL, _)) => Box::new(Hermes::default()),
            (ToolFormat::Xml, Atom::Mark(CALL, _)) => Box::new(Xml::default()),
            // A grammar holds only calls that start with their tag.
            (ToolFormat::Xml, Atom::Mark(FUNCTION, _)) if !self.reply.is_constrained() => Box::new(Xml::default()),
            (ToolFormat::Mistral, Atom::Mark(TOOL_CALLS, _)) => Box::new(Mistral::default()),
            (ToolFormat::Llama, Atom::Mark(PYTHON_TAG, _)) => Box::new(Llama::default()),
            (ToolFormat::Llama, Atom::Char('{')) if self.last != Last::Text => Box::new(Llama::default()),
            _ => return None,
        })
    }

    /// Whether `atom` may only separate a call from what is beside it.
    fn is_gap(&self, atom: Atom) -> bool {
        atom.is_space() || (atom == Atom::Char(';') && self.last == Last::Call)
    }

    fn release(&mut self, out: &mut Output) {
        out.add(Piece::Text(std::mem::take(&mut self.held)));
        self.last = Last::Text;
    }
}
