//! What each sequence is charged, under one budget, and where it can resume.
//!
//! A state is charged for its capacity, and decoding states of equal capacity share a buffer. So padding is the raising
//! of one state's capacity to another's, and is paid for like any reservation. Nothing here touches an array: the next
//! step first makes the buffers match ([`crate::buffer::settle`]).

use russet_kernels::{StateId, StepLimits, Store};
use slab::Slab;

use crate::MlxBackend;
use crate::buffer::Home;
use crate::layout::{GROWTH, Layout};

/// How far a decoding state may reserve ahead or roll back, and still be decoding. A draft model does both.
const LOOKAHEAD: usize = 64;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Activity {
    #[default]
    Prefilling,
    /// Advancing by a short span a step.
    Decoding,
    Shelved,
}

/// How far a state's arrays have come. Rolling back changes only the state's length, and never an array.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    /// The position of recurrent states. Their logs hold the positions from here to `written`.
    pub settled: usize,
    /// The end of the last span, and so of the histories.
    pub written: usize,
    /// The furthest end of any span. Rings have lost what lies more than their size before it.
    pub furthest: usize,
}

/// A state's span in a tentative step.
#[derive(Clone, Copy)]
pub(crate) struct Guess {
    pub end: usize,
    /// Its row in that step.
    pub row: usize,
}

#[derive(Default)]
pub(crate) struct State {
    pub length: usize,
    pub capacity: usize,
    pub activity: Activity,
    pub marks: Marks,
    pub guess: Option<Guess>,
    /// Where its arrays are now.
    pub home: Option<Home>,
    /// Whether they were part of an evaluation that failed.
    pub is_lost: bool,
}

impl State {
    /// The positions that a copy must keep.
    pub fn extent(&self) -> usize {
        self.guess.map_or(self.length, |guess| guess.end)
    }
}

/// Every state.
#[derive(Default)]
pub(crate) struct States {
    pub all: Slab<State>,
    pub layout: Layout,
    /// Whether the buffers may no longer match the states.
    pub unsettled: bool,
    /// How many steps have begun, which is the number of the latest.
    pub steps: u64,
    used_bytes: usize,
    budget_bytes: usize,
}

impl States {
    pub fn set_activity(&mut self, id: usize, activity: Activity) {
        self.unsettled |= std::mem::replace(&mut self.all[id].activity, activity) != activity;
    }

    /// Gives up the arrays that `step` and later ones wrote, after the device has failed in it. They may also hold
    /// states that sat the step out, which must not go on from whatever is there now.
    pub fn lose_from(&mut self, step: u64) {
        for (_, state) in &mut self.all {
            if state.home.take_if(|home| home.buffer.written_in.get() >= step).is_some() {
                state.is_lost |= state.length > 0;
                self.unsettled = true;
            }
        }
    }

    fn set_capacity(&mut self, id: usize, capacity: usize) {
        let before = std::mem::replace(&mut self.all[id].capacity, capacity);
        if before != capacity {
            self.used_bytes = self.used_bytes - self.layout.bytes(before) + self.layout.bytes(capacity);
            self.unsettled = true;
        }
    }

    fn free_bytes(&self) -> usize {
        self.budget_bytes - self.used_bytes
    }

    /// The bytes that it takes to raise `id` to `capacity`.
    fn cost(&self, id: usize, capacity: usize) -> usize {
        let before = self.all[id].capacity;
        if before == capacity { 0 } else { self.layout.bytes(capacity) - self.layout.bytes(before) }
    }

    /// Whether a sequence is long enough to be padded to `capacity`.
    fn may_pad(&self, length: usize, capacity: usize) -> bool {
        capacity <= 2 * self.layout.capacity_for(length).max(GROWTH)
    }

    fn doing(&self, activity: Activity) -> impl Iterator<Item = (usize, &State)> {
        self.all.iter().filter(move |(_, state)| state.activity == activity)
    }

    fn reserve(&mut self, id: usize, length: usize) -> bool {
        let state = &self.all[id];
        let stride = if state.activity == Activity::Decoding { LOOKAHEAD } else { self.layout.short_span() };
        let decodes = state.length > 0 && (state.length + 1..=state.length + stride).contains(&length);
        let mut capacity = self.layout.capacity_for(length).max(state.capacity);
        let mut members = vec![id];
        if decodes && (state.activity != Activity::Decoding || capacity > state.capacity) {
            let (shared, peers) = self.company(id, length, capacity);
            let cost: usize = peers.iter().map(|&peer| self.cost(peer, shared)).sum();
            let shelved = self.doing(Activity::Shelved).filter(|&(other, _)| other != id);
            let evictable = shelved.map(|(_, state)| self.layout.bytes(state.capacity));
            if cost <= self.free_bytes() {
                (capacity, members) = (shared, peers);
            } else if cost <= self.free_bytes() + evictable.sum::<usize>() {
                // A busy server's cache is always full. Unless it gave way to padding, nothing would decode together.
                return false;
            }
        }
        if self.cost(id, capacity) > self.free_bytes() {
            return false;
        }
        for member in members {
            self.set_capacity(member, capacity);
        }
        if decodes {
            self.set_activity(id, Activity::Decoding);
        } else if self.all[id].activity == Activity::Shelved {
            self.set_activity(id, Activity::Prefilling);
        }
        true
    }

    /// The capacity, at least `needed`, at which `id` would share a buffer, and the states to raise to it.
    fn company(&self, id: usize, length: usize, needed: usize) -> (usize, Vec<usize>) {
        let peers = || self.doing(Activity::Decoding).filter(|&(peer, _)| peer != id);
        let capacities = peers().map(|(_, peer)| peer.capacity);
        let shared = capacities.filter(|&capacity| self.may_pad(length, capacity)).fold(needed, usize::max);
        let raised = peers().filter(|(_, peer)| peer.capacity < shared && self.may_pad(peer.length, shared));
        (shared, raised.map(|(peer, _)| peer).chain([id]).collect())
    }
}

impl Store for MlxBackend {
    fn set_limits(&mut self, limits: StepLimits) {
        assert!(self.states.all.is_empty(), "limits are set before any state exists");
        // A draft model has no drafts, but catches up by spans of two, which must not take it out of its buffer.
        self.states.layout.drafts = limits.drafts.max(1);
    }

    fn resumes_anywhere(&self) -> bool {
        self.states.layout.window == 0 && !self.states.layout.recurrent
    }

    fn set_budget(&mut self, bytes: usize) {
        self.states.budget_bytes = bytes;
    }

    fn used_bytes(&self) -> usize {
        self.states.used_bytes
    }

    fn bytes_for(&self, tokens: usize) -> usize {
        self.states.layout.bytes(self.states.layout.capacity_for(tokens))
    }

    fn create(&mut self) -> StateId {
        StateId(self.states.all.insert(State::default()))
    }

    fn reserve(&mut self, state: StateId, length: usize) -> bool {
        self.states.reserve(state.0, length)
    }

    fn resumable(&self, state: StateId, position: usize) -> usize {
        let (State { length, marks, .. }, layout) = (&self.states.all[state.0], &self.states.layout);
        let position = position.min(*length);
        let first_seen = (position + 1).saturating_sub(layout.window);
        let rings_can = layout.window == 0 || first_seen + layout.ring() >= marks.furthest;
        if rings_can && (!layout.recurrent || position >= marks.settled) { position } else { 0 }
    }

    fn fork(&mut self, state: StateId, position: usize) -> Option<StateId> {
        assert_eq!(self.resumable(state, position), position);
        if position == 0 {
            return Some(self.create());
        }
        if self.bytes_for(position) > self.states.free_bytes() {
            return None;
        }
        let State { marks, ref home, is_lost, .. } = self.states.all[state.0];
        let fork = State { length: position, marks, home: home.as_ref().map(Home::lend), is_lost, ..State::default() };
        let fork = self.states.all.insert(fork);
        self.states.set_capacity(fork, self.states.layout.capacity_for(position));
        Some(StateId(fork))
    }

    fn truncate(&mut self, state: StateId, position: usize) {
        assert_eq!(self.resumable(state, position), position);
        let (StateId(id), states) = (state, &mut self.states);
        if position == 0 {
            states.set_capacity(id, 0);
            states.all[id] = State::default();
            return;
        }
        let state = &mut states.all[id];
        // Rejected drafts leave their room as padding. To give it up would be to leave the shared buffer, by a copy.
        let stays = state.activity == Activity::Decoding && state.length - position <= LOOKAHEAD;
        (state.length, state.guess) = (position, None);
        if !stays {
            states.set_capacity(id, states.layout.capacity_for(position));
        }
    }

    fn shelve(&mut self, state: StateId) {
        self.states.set_activity(state.0, Activity::Shelved);
        self.truncate(state, self.states.all[state.0].length);
    }

    fn is_lost(&self, state: StateId) -> bool {
        self.states.all[state.0].is_lost
    }

    fn release(&mut self, StateId(id): StateId) {
        self.states.set_capacity(id, 0);
        self.states.all.remove(id);
    }
}
