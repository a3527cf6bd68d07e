//! A store that remembers which tokens each state holds, and panics on any misuse.

use std::collections::HashMap;
use std::rc::Rc;

use russet_scheduler::{Partition, Store};

pub const BLOCK: usize = 4;

/// A block of memory, which holds a count on the store's meter while it lives.
type Block = Rc<Rc<()>>;

#[derive(Default)]
struct State {
    tokens: Vec<u32>,
    /// The position before the last span's drafts.
    settled: usize,
    blocks: Vec<Block>,
    /// That of the first sequence that wrote to it, or to the state that it was forked from.
    partition: Option<Partition>,
}

pub struct ToyStore {
    /// In blocks.
    budget: usize,
    /// The most tokens that leave room for an image.
    pub beside_images: usize,
    /// Whether a fork shares whole blocks, or copies them.
    shares: bool,
    /// A state resumes at its end, among its last drafts, and at multiples of this.
    stride: usize,
    states: HashMap<usize, State>,
    created: usize,
    meter: Rc<()>,
}

impl ToyStore {
    pub fn new(tokens: usize, shares: bool, stride: usize) -> Self {
        let (states, created, meter) = Default::default();
        Self { budget: tokens.div_ceil(BLOCK), beside_images: tokens, shares, stride, states, created, meter }
    }

    /// Appends `tokens`, which end with `drafts` guesses, at `start`, and returns all that the state holds.
    pub fn write(&mut self, state: usize, start: usize, tokens: &[u32], drafts: usize) -> &[u32] {
        let state = self.get(state);
        assert_eq!(state.tokens.len(), start, "a span starts at its state's length");
        assert!(start + tokens.len() <= state.blocks.len() * BLOCK, "a span is reserved");
        state.tokens.extend_from_slice(tokens);
        state.settled = state.tokens.len() - drafts;
        &state.tokens
    }

    pub fn assert_within(&mut self, state: usize, partition: Partition) {
        assert_eq!(*self.get(state).partition.get_or_insert(partition), partition, "partitions share nothing");
    }

    pub fn live_states(&self) -> usize {
        self.states.len()
    }

    fn get(&mut self, state: usize) -> &mut State {
        self.states.get_mut(&state).expect("the state is live")
    }

    fn used(&self) -> usize {
        Rc::strong_count(&self.meter) - 1
    }

    fn allocate(&self, count: usize) -> Option<Vec<Block>> {
        (self.used() + count <= self.budget).then(|| (0..count).map(|_| Rc::new(Rc::clone(&self.meter))).collect())
    }
}

impl Store for ToyStore {
    type State = usize;

    fn resumes_anywhere(&self) -> bool {
        self.stride == 1
    }

    fn create(&mut self) -> usize {
        self.created += 1;
        self.states.insert(self.created, State::default());
        self.created
    }

    fn reserve(&mut self, state: usize, length: usize) -> bool {
        let missing = length.div_ceil(BLOCK).saturating_sub(self.get(state).blocks.len());
        self.allocate(missing).map(|blocks| self.get(state).blocks.extend(blocks)).is_some()
    }

    fn resumable(&self, state: usize, position: usize) -> usize {
        let State { tokens, settled, .. } = &self.states[&state];
        if position >= *settled { position.min(tokens.len()) } else { position - position % self.stride }
    }

    fn fork(&mut self, state: usize, position: usize) -> Option<usize> {
        assert_eq!(self.resumable(state, position), position);
        let shared = if self.shares { position / BLOCK } else { 0 };
        let own = self.allocate(position.div_ceil(BLOCK) - shared)?;
        let source = self.get(state);
        let copy = State {
            tokens: source.tokens[..position].to_vec(),
            settled: position,
            blocks: [&source.blocks[..shared], &own].concat(),
            partition: source.partition,
        };
        let fork = self.create();
        *self.get(fork) = copy;
        Some(fork)
    }

    fn truncate(&mut self, state: usize, position: usize) {
        assert_eq!(self.resumable(state, position), position);
        self.get(state).tokens.truncate(position);
        self.get(state).settled = position;
        self.get(state).blocks.truncate(position.div_ceil(BLOCK));
    }

    fn reserve_for_images(&mut self) -> bool {
        self.used() <= self.beside_images.div_ceil(BLOCK)
    }

    fn shelve(&mut self, state: usize) {
        let state = self.get(state);
        assert_eq!(state.blocks.len(), state.tokens.len().div_ceil(BLOCK), "the cache holds no reservation");
    }

    fn release(&mut self, state: usize) {
        self.states.remove(&state).expect("a state is released once");
    }
}
