//! What comes out of the engine.

use std::sync::Arc;

use russet_sampling::{Alternatives, TokenLogprobs};

use crate::DraftCounts;

/// Something that happened to one request.
///
/// The order is: `Progress` (at least twice) with any `PromptLogprobs` between, then `Token`s or one `NextLogprobs`,
/// then `Finished`. `Failed` can come at any point. Nothing follows `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Sent when the request starts to run, and after each step that takes its prompt or one of its images further.
    Progress {
        /// The prompt tokens that came from the prefix cache; the same in each event.
        cached: usize,
        /// The prompt tokens that are done, the cached ones included. The last event has the prompt's length.
        processed: usize,
        /// Present if this reports work on an image, in which case `processed` has not changed.
        encoding: Option<ImageProgress>,
    },
    /// The next run of scored prompt tokens. Each is reported once, in order.
    PromptLogprobs(Vec<TokenLogprobs>),
    /// A generated token. A stop token is reported too.
    Token {
        /// The token.
        token: u32,
        /// Present if the request asked for logprobs.
        logprobs: Option<TokenLogprobs>,
        /// The request's totals, up to and with this token.
        drafts: DraftCounts,
    },
    /// The position after the prompt, for a request that asks for logprobs and generates nothing.
    NextLogprobs(Alternatives),
    /// The request is complete.
    Finished {
        /// Why.
        reason: FinishReason,
        /// How often it gave up its memory, to older requests or while it was paused.
        preemptions: usize,
    },
    /// A step that held the request failed, its grammar could not be followed, its reader never caught up, or the
    /// engine stopped.
    Failed(Arc<str>),
}

/// How far the encoding of an image has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageProgress {
    /// Its index in the request.
    pub image: usize,
    /// The pieces of work that are done.
    pub pieces_done: usize,
    /// How many there are in all.
    pub pieces: usize,
}

/// Why a request is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// It generated this stop token.
    Stop(u32),
    /// It generated `max_tokens` tokens.
    Length,
    /// Its grammar allows nothing more.
    Complete,
}
