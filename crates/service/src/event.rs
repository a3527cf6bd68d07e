//! What the service reports.

use std::time::Duration;

/// Something that happened to one choice. Choices are numbered by prompt, then within the prompt.
///
/// A choice yields any `Progress`, at most one `Prompt`, any output, and one `Finish`, in that order. Only a
/// chat's output holds reasoning and calls.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// The choice's number.
    pub choice: usize,
    /// What happened.
    pub kind: EventKind,
}

impl Event {
    /// How many ids and logprobs it holds, which is a measure of the time to write it out.
    pub fn numbers(&self) -> usize {
        match &self.kind {
            EventKind::Prompt(passage) | EventKind::Delta(passage) => passage.numbers(),
            EventKind::Finish(finish) => finish.next_logprobs.len(),
            _ => 0,
        }
    }
}

/// The kinds of [`Event`].
#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// Prefill, or the encoding of an image, advanced. Only on request, and only for the first choice of each prompt.
    Progress(Progress),
    /// The prompt, when `echo` or `prompt_logprobs` asked for it.
    Prompt(Passage),
    /// Every token, at once, and the text of the answer. That lags while it may be half a character, or start a stop
    /// string or a call.
    Delta(Passage),
    /// More of the reasoning.
    Reasoning(String),
    /// A tool call starts.
    Call {
        /// Its number within the choice.
        index: usize,
        /// An id that no other call has.
        id: String,
        /// The tool.
        name: String,
    },
    /// More of the latest call's arguments.
    Arguments {
        /// The call's number.
        index: usize,
        /// JSON text, as far as the model writes valid JSON and is not cut short.
        text: String,
    },
    /// The choice is complete.
    Finish(Finish),
}

/// How far prefill has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// The prompt's length.
    pub total: usize,
    /// Tokens that came from the cache.
    pub cached: usize,
    /// Tokens done, cached ones included.
    pub processed: usize,
    /// The time since admission.
    pub elapsed: Duration,
}

/// Text and tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Passage {
    /// Whole characters. A prompt's text is empty without `echo`.
    pub text: String,
    /// A prompt's tokens start at `prompt_logprobs_start`. An output's include the token that stopped it.
    pub tokens: Vec<Token>,
}

impl Passage {
    pub(crate) fn numbers(&self) -> usize {
        let logprobs = self.tokens.iter().filter_map(|token| token.logprobs.as_ref());
        self.tokens.len() + logprobs.map(|at| 1 + at.top.len() + at.requested.len()).sum::<usize>()
    }
}

/// A token of a prompt or an output.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Present when asked for, except on the first token reported of a prompt.
    pub logprobs: Option<Logprobs>,
}

/// The model's distribution at one position, before penalties, bias, temperature and filters. All values are finite.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The logprob of the token at this position.
    pub logprob: f32,
    /// Its rank; the likeliest token has 1.
    pub rank: u32,
    /// The likeliest tokens, best first.
    pub top: Vec<Candidate>,
    /// The tokens of `logprob_token_ids`, in their order.
    pub requested: Vec<Candidate>,
}

/// A token that could stand at a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// Its id.
    pub id: u32,
    /// Its logprob.
    pub logprob: f32,
    /// Its rank; the likeliest token has 1.
    pub rank: u32,
}

/// How a choice ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Finish {
    /// Why.
    pub reason: FinishReason,
    /// This choice's counts.
    pub usage: Usage,
    /// From admission to the first generated token, or to the end if there was none.
    pub prefill_time: Duration,
    /// From the first generated token to the last.
    pub decode_time: Duration,
    /// How often it gave up its memory to other requests. The engine reports none for a choice that a stop string ends.
    pub preemptions: usize,
    /// With `max_tokens` 0 and `logprobs`: the tokens of `logprob_token_ids` at the position after the prompt.
    pub next_logprobs: Vec<Candidate>,
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// One of the model's end tokens.
    EndToken(u32),
    /// One of the request's stop tokens.
    StopToken(u32),
    /// One of the request's stop strings.
    StopString(String),
    /// The constraint allows nothing more.
    Complete,
    /// The model has made its calls.
    ToolCalls,
    /// The token limit, or the end of the context.
    Length,
}

/// Token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Tokens read, cached ones included.
    pub prompt_tokens: usize,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: usize,
    /// Tokens generated.
    pub completion_tokens: usize,
    /// Those of them that were reasoning.
    pub reasoning_tokens: usize,
    /// Tokens that speculation guessed and the model checked.
    pub drafted_tokens: usize,
    /// Those that were right. They are part of `completion_tokens`.
    pub accepted_tokens: usize,
}

impl Usage {
    /// Tokens read and generated.
    pub fn total_tokens(&self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }
}
