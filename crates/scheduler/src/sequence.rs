//! One sequence's progress.

use std::ops::Range;

use crate::cache::Prefix;
use crate::points::Points;
use crate::step::Plan;
use crate::trie::common_prefix;
use crate::{Input, Span};

/// Names a sequence. Lower ids are older: they start first and are preempted last.
pub type SequenceId = u64;

/// A sequence reuses, and waits for, only what others of its own partition compute.
pub type Partition = u64;

/// A sequence to run.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token. Equal tokens must stand for equal inputs, so those of an image name its content.
    pub prompt: Vec<u32>,
    /// The most tokens that will be generated. The prompt's last position is an output even if this is zero.
    pub max_tokens: usize,
    /// The first position whose logits are wanted, if that is before the prompt's last. Reuse stops there.
    pub first_output: Option<usize>,
    /// Where the prompt's turns part, in order. If the store does not resume anywhere, the first and the last two are
    /// kept for later prompts.
    pub resume_points: Vec<usize>,
    /// The positions of each image, in order. None is computed until it is [supplied](crate::Scheduler::supply_image).
    pub images: Vec<Range<usize>>,
    /// With whom it shares prefixes.
    pub partition: Partition,
}

/// What outlives a preemption.
#[derive(Debug)]
pub(crate) struct Sequence {
    pub(crate) id: SequenceId,
    pub(crate) partition: Partition,
    /// The prompt and the tokens pushed since.
    pub(crate) tokens: Vec<u32>,
    pub(crate) prompt_length: usize,
    pub(crate) marks: Vec<usize>,
    pub(crate) images: Vec<Range<usize>>,
    /// Positions from here on are never computed.
    pub(crate) end: usize,
    /// The first position whose logits are still wanted. All later ones are wanted too.
    pub(crate) next_output: usize,
    /// Whether its newest token is not to be computed yet.
    pub(crate) held: bool,
    /// Whether it generates nothing.
    pub(crate) only_reads: bool,
}

impl Sequence {
    pub(crate) fn new(id: SequenceId, request: Request) -> Self {
        let Request { prompt: tokens, max_tokens, first_output, resume_points: marks, images, partition } = request;
        let last = tokens.len().checked_sub(1).expect("a prompt has at least one token");
        let next_output = first_output.map_or(last, |first| first.min(last));
        let end = last.saturating_add(max_tokens.max(1));
        Self {
            id,
            partition,
            tokens,
            prompt_length: last + 1,
            marks,
            images,
            end,
            next_output,
            held: false,
            only_reads: max_tokens == 0,
        }
    }

    /// The tokens of a waiting sequence that it need not compute itself.
    pub(crate) fn reusable(&self) -> Prefix<'_> {
        self.prefix(self.next_output)
    }

    /// Its first `length` tokens, as the cache knows them.
    pub(crate) fn prefix(&self, length: usize) -> Prefix<'_> {
        Prefix { partition: self.partition, tokens: &self.tokens[..length] }
    }

    /// How many tokens of `prefix` it starts with, if those are more than `floor`.
    pub(crate) fn shares(&self, prefix: Prefix<'_>, floor: usize) -> Option<usize> {
        // Most comparisons end here, however long the sequences are.
        let may = self.partition == prefix.partition && self.tokens.get(floor)? == prefix.tokens.get(floor)?;
        may.then(|| common_prefix(&self.tokens, prefix.tokens)).filter(|&shared| shared > floor)
    }
}

/// A sequence that holds memory.
#[derive(Debug)]
pub(crate) struct Running<State> {
    pub(crate) sequence: Sequence,
    pub(crate) state: State,
    /// The positions that have been planned, in this step or earlier. At most `next_output`.
    pub(crate) computed: usize,
    /// Where its spans are to end. None is before `computed`.
    pub(crate) points: Points,
    /// The index of the first image that it needs and has not been supplied with.
    pub(crate) next_image: usize,
    /// Whether it is to give up its memory in the next step.
    pub(crate) paused: bool,
    /// The number of the last step that held it, or zero.
    pub(crate) last_step: u64,
    /// Where its span started in that step.
    last_start: usize,
    /// The output row, in that step, of its last position.
    last_row: usize,
}

impl<State: Copy> Running<State> {
    pub(crate) fn new(sequence: Sequence, state: State, computed: usize, points: Points) -> Self {
        let next_image = sequence.images.partition_point(|image| image.end <= computed);
        Self { sequence, state, computed, points, next_image, paused: false, last_step: 0, last_start: 0, last_row: 0 }
    }

    /// The positions that steps before `number` have computed.
    pub(crate) fn written(&self, number: u64) -> usize {
        if self.last_step == number { self.last_start } else { self.computed }
    }

    /// The positions that step `number` could still compute. A token that the previous step will yield counts.
    pub(crate) fn gap(&self, number: u64) -> usize {
        let known = self.sequence.tokens.len();
        let pending = self.computed == known && self.last_step + 1 == number;
        let reachable =
            self.sequence.end.min(if self.sequence.held { known - 1 } else { known + usize::from(pending) });
        if self.last_step == number { 0 } else { reachable.saturating_sub(self.computed) }
    }

    /// Adds the longest span of at most `room` tokens to `plan`, if it can take one at all.
    pub(crate) fn advance(&mut self, plan: &mut Plan<State>, room: usize) {
        let Sequence { id, tokens, next_output, images, .. } = &self.sequence;
        let (start, gap) = (self.computed, self.gap(plan.number));
        let stops = self.points.first().into_iter().chain(images.get(self.next_image).map(|image| image.start));
        let end = stops.fold(start + gap.min(room), usize::min).min(next_output.saturating_add(plan.outputs_left()));
        if end <= start {
            return;
        }
        let outputs = end.saturating_sub(*next_output);
        let input = if start == tokens.len() {
            Input::Pending(self.last_row)
        } else {
            let offset = plan.step.tokens.len();
            plan.step.tokens.extend_from_slice(&tokens[start..end]);
            Input::Tokens(offset..plan.step.tokens.len())
        };
        let span = Span { id: *id, state: self.state, positions: start..end, input, outputs, drafts: 0 };
        plan.add(span, gap > 1 && !images.is_empty());
        self.sequence.next_output += outputs;
        self.computed = end;
        self.last_step = plan.number;
        self.last_start = start;
        self.last_row = plan.outputs_used.saturating_sub(1);
    }
}
