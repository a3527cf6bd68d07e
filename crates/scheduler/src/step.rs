//! The plan of one step.

use std::ops::Range;

use crate::sequence::Sequence;
use crate::{Limits, SequenceId};

/// The tokens of a span.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    /// This part of [`Step::tokens`].
    Tokens(Range<usize>),
    /// The token, not yet pushed, of this output row of the previous step.
    Pending(usize),
}

/// Consecutive positions of one sequence.
#[derive(Clone, Debug)]
pub struct Span<State> {
    /// The sequence.
    pub id: SequenceId,
    /// Its memory, which is written up to the first position and reserved past the last.
    pub state: State,
    /// At least one position.
    pub positions: Range<usize>,
    /// The tokens at those positions.
    pub input: Input,
    /// How many positions, at the span's end, need logits. Only a draft's position is ever an output twice.
    pub outputs: usize,
    /// How many tokens, at the span's end, are guesses.
    pub drafts: usize,
}

impl<State> Span<State> {
    /// The positions that need logits.
    pub fn output_positions(&self) -> Range<usize> {
        self.positions.end - self.outputs..self.positions.end
    }
}

/// What to run next, and what became of sequences while it was planned.
///
/// Output rows are numbered in span order, then by position.
#[derive(Clone, Debug)]
pub struct Step<State> {
    /// At most one for each sequence.
    pub spans: Vec<Span<State>>,
    /// The known tokens of all spans.
    pub tokens: Vec<u32>,
    /// The sequences that start or resume here, each with the number of tokens that it reuses.
    pub admitted: Vec<(SequenceId, usize)>,
    /// The sequences that gave their memory to older ones and wait again, or gave it up because they are paused.
    pub preempted: Vec<SequenceId>,
    /// The sequences that were dropped, because they do not fit even when alone in the store.
    pub too_long: Vec<SequenceId>,
    /// How many more tokens, each an output, the budgets allow.
    pub spare_rows: usize,
}

impl<State> Step<State> {
    /// The number of tokens in all spans.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.positions.len()).sum()
    }

    /// The guesses at the end of `span`.
    pub fn drafts(&self, span: &Span<State>) -> &[u32] {
        match &span.input {
            Input::Tokens(range) => &self.tokens[range.end - span.drafts..range.end],
            Input::Pending(_) => &[],
        }
    }
}

/// A step that is being planned, and what is left of its budgets.
pub(crate) struct Plan<State> {
    pub(crate) step: Step<State>,
    /// Counts steps from one.
    pub(crate) number: u64,
    limits: Limits,
    /// The cost, in tokens, of work that was done beside the step.
    charged: usize,
    tokens_used: usize,
    /// The part of `tokens_used` that prompts with images took.
    image_tokens_used: usize,
    pub(crate) outputs_used: usize,
}

impl<State> Plan<State> {
    pub(crate) fn new(number: u64, limits: Limits, charged: usize) -> Self {
        let (spans, tokens, admitted, preempted, too_long, spare_rows) = Default::default();
        let step = Step { spans, tokens, admitted, preempted, too_long, spare_rows };
        Self { step, number, limits, charged, tokens_used: 0, image_tokens_used: 0, outputs_used: 0 }
    }

    pub(crate) fn outputs_left(&self) -> usize {
        self.limits.step_outputs.get() - self.outputs_used
    }

    /// Whether not even one more token can be decoded.
    pub(crate) fn is_full(&self) -> bool {
        self.tokens_used >= self.limits.step_tokens.get() || self.outputs_left() == 0
    }

    /// The most tokens that the prompt of `sequence` can still get.
    pub(crate) fn room_for(&self, sequence: &Sequence) -> usize {
        let (step, image_step) = (self.limits.step_tokens.get(), self.limits.image_step_tokens.get());
        let room = if self.outputs_left() == 0 {
            0
        } else if sequence.images.is_empty() {
            step.saturating_sub(self.tokens_used)
        } else {
            image_step.saturating_sub(self.image_tokens_used).min(step.max(image_step) - self.tokens_used)
        };
        room.saturating_sub(self.charged)
    }

    /// Adds a span, which is part of a prompt with images or not.
    pub(crate) fn add(&mut self, span: Span<State>, with_images: bool) {
        self.tokens_used += span.positions.len();
        self.image_tokens_used += if with_images { span.positions.len() } else { 0 };
        self.outputs_used += span.outputs;
        self.step.spans.push(span);
    }

    pub(crate) fn finish(mut self) -> Step<State> {
        let tokens_left = self.limits.step_tokens.get().saturating_sub(self.tokens_used + self.charged);
        self.step.spare_rows = tokens_left.min(self.outputs_left());
        self.step
    }
}
