//! How a step's attention divides into tasks. One plan serves every layer that sees the same positions.
//!
//! A query's result is the merge, in position order, of one partial result for each segment. A long span's tasks merge
//! as they go. A short span, as in decoding, has too few queries to keep the threads busy, so each of its segments is a
//! task, shared with every other span that holds the same blocks, and the merge comes afterwards. Either way the
//! arithmetic is the same.

use std::ops::Range;

use russet_kernels::{AttentionSpec, Batch};

use crate::device::chunk;
use crate::pages::Shared;
use crate::store::{BLOCK, Memory};

/// Positions in a segment.
pub(super) const SEGMENT: usize = 4 * BLOCK;
/// The most tokens in a task; with any number of heads to a key, their queries fill whole tiles.
const TASK_TOKENS: usize = 12;

/// Which positions a layer's tokens see.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Sight {
    #[default]
    Causal,
    Window(usize),
    /// Causal, but for position 0.
    Drafting,
    /// Every one of this many.
    All(usize),
}

impl Sight {
    pub fn of(spec: &AttentionSpec) -> Self {
        if spec.drafting { Self::Drafting } else { spec.window.map_or(Self::Causal, Self::Window) }
    }

    fn from(self, position: usize) -> Range<usize> {
        match self {
            Self::Causal => 0..position + 1,
            Self::Window(window) => (position + 1).saturating_sub(window)..position + 1,
            Self::Drafting => position.min(1)..position + 1,
            Self::All(count) => 0..count,
        }
    }
}

fn segments(positions: &Range<usize>) -> Range<usize> {
    positions.start / SEGMENT..positions.end.div_ceil(SEGMENT)
}

/// A token of the step.
pub(super) struct Token {
    pub position: usize,
    pub sees: Range<usize>,
    /// The block that it is stored in.
    pub block: Shared<u8>,
    /// The slots of its partial results, in position order.
    pub slots: Range<usize>,
}

/// A token's part in a task.
pub(super) struct Query {
    pub row: usize,
    pub slot: usize,
}

/// Tokens that read the same blocks over a range of segments.
pub(super) struct Task {
    pub queries: Range<usize>,
    /// Where their sequence starts in [`Plan::blocks`].
    pub table: usize,
    pub segments: Range<usize>,
}

#[derive(Default)]
pub(super) struct Plan {
    pub sight: Sight,
    pub tokens: Vec<Token>,
    pub blocks: Vec<Shared<u8>>,
    pub queries: Vec<Query>,
    pub tasks: Vec<Task>,
    pub slots: usize,
    pieces: Vec<Piece>,
}

/// One segment of one token of a short span.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    segment: usize,
    /// Equal for spans that hold the same blocks there.
    identity: usize,
    row: usize,
    table: usize,
}

impl Plan {
    pub fn new(sight: Sight) -> Self {
        Self { sight, ..Self::default() }
    }

    pub fn fill(&mut self, batch: &Batch<'_>, memory: &Memory) {
        self.tokens.clear();
        self.blocks.clear();
        self.queries.clear();
        self.tasks.clear();
        self.pieces.clear();
        self.slots = 0;
        if batch.tentative && self.sight != Sight::Drafting {
            return;
        }
        for span in batch.spans {
            let table = self.blocks.len();
            memory.list_blocks(span.state, matches!(self.sight, Sight::Window(_)), &mut self.blocks);
            if span.rows() > TASK_TOKENS {
                self.add_long_span(table, span.start..span.end());
            } else {
                self.add_short_span(table, span.start..span.end());
            }
        }
        self.group_pieces();
    }

    pub fn has_only_short_spans(&self) -> bool {
        self.pieces.len() == self.queries.len()
    }

    /// Returns the token's row.
    fn add_token(&mut self, table: usize, position: usize, slots: usize) -> usize {
        let (block, sees) = (self.blocks[table + position / BLOCK], self.sight.from(position));
        self.tokens.push(Token { position, sees, block, slots: self.slots..self.slots + slots });
        self.slots += slots;
        self.tokens.len() - 1
    }

    pub fn add_long_span(&mut self, table: usize, positions: Range<usize>) {
        for task in 0..positions.len().div_ceil(TASK_TOKENS) {
            let (first_query, first_row) = (self.queries.len(), self.tokens.len());
            for offset in chunk(task, TASK_TOKENS, positions.len()) {
                let row = self.add_token(table, positions.start + offset, 1);
                self.queries.push(Query { row, slot: self.slots - 1 });
            }
            let seen = self.tokens[first_row].sees.start..self.tokens[self.tokens.len() - 1].sees.end;
            self.tasks.push(Task { queries: first_query..self.queries.len(), table, segments: segments(&seen) });
        }
    }

    fn add_short_span(&mut self, table: usize, positions: Range<usize>) {
        for position in positions.clone() {
            let segments = segments(&self.sight.from(position));
            let row = self.add_token(table, position, segments.len());
            for segment in segments {
                // Spans that share a block share all those before it, unless a window has dropped some.
                let last = chunk(segment, SEGMENT, positions.end).end - 1;
                let identity = match self.sight {
                    Sight::Window(_) => table,
                    _ => self.blocks[table + last / BLOCK].at(0).addr(),
                };
                self.pieces.push(Piece { segment, identity, row, table });
            }
        }
    }

    fn group_pieces(&mut self) {
        self.pieces.sort_unstable();
        let groups = self.pieces.chunk_by(|a, b| (a.segment, a.identity) == (b.segment, b.identity));
        for pieces in groups.flat_map(|group| group.chunks(TASK_TOKENS)) {
            let (first, &Piece { segment, table, .. }) = (self.queries.len(), &pieces[0]);
            let slot = |token: &Token| token.slots.start + segment - segments(&token.sees).start;
            self.queries
                .extend(pieces.iter().map(|piece| Query { row: piece.row, slot: slot(&self.tokens[piece.row]) }));
            self.tasks.push(Task { queries: first..self.queries.len(), table, segments: segment..segment + 1 });
        }
    }
}
