//! The memory of sequences.
//!
//! A state has up to three parts, each from its own slabs: blocks for the layers that see every position, blocks for
//! window layers, which are dropped as the window moves on, and one slot for all recurrent layers.

mod slabs;
mod table;

use russet_kernels::{Span, StateId, StepLimits, Store};

use self::slabs::Slabs;
pub(crate) use self::table::BLOCK;
use self::table::Table;
use crate::CpuBackend;
use crate::pages::Shared;
use crate::pool::Pool;

#[derive(Default)]
struct State {
    length: usize,
    /// The position before the last span's drafts. Recurrent layers have advanced only this far, and keep the inputs
    /// of later positions to replay.
    settled: usize,
    full: Table,
    windowed: Table,
    slot: Option<usize>,
}

/// A place in the recurrent slot, whose size depends on the most drafts in a span.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    fixed_bytes: usize,
    bytes_per_draft: usize,
}

/// A state's recurrent memory, as a step finds it.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    start: Shared<u8>,
    most_drafts: usize,
    /// How many of the previous span's drafts were kept.
    pub accepted: usize,
}

impl Slot {
    pub fn at(self, place: Place) -> *mut f32 {
        self.start.at(place.fixed_bytes + self.most_drafts * place.bytes_per_draft).cast()
    }
}

pub(crate) struct Memory {
    full: Slabs,
    windowed: Slabs,
    slots: Slabs,
    /// The longest window, less the token itself.
    reach: usize,
    slot_end: Place,
    limits: StepLimits,
    budget: usize,
    states: Vec<State>,
    free_states: Vec<usize>,
}

impl Memory {
    pub fn new() -> Self {
        let (full, windowed, slots, slot_end, states, free_states) = Default::default();
        let limits = StepLimits { tokens: 0, drafts: 0 };
        Self { full, windowed, slots, reach: 0, slot_end, limits, budget: 0, states, free_states }
    }

    /// Adds `bytes` to every block of the layers with or without a window, and returns their offset in it.
    pub fn add_attention(&mut self, bytes: usize, window: Option<usize>) -> usize {
        self.reach = self.reach.max(window.map_or(0, |window| window - 1));
        let slabs = if window.is_some() { &mut self.windowed } else { &mut self.full };
        slabs.block_bytes += bytes;
        slabs.block_bytes - bytes
    }

    /// Adds floats to every slot. They start as zeros.
    pub fn add_recurrent(&mut self, fixed_floats: usize, floats_per_draft: usize) -> Place {
        let place = self.slot_end;
        self.slot_end.fixed_bytes += fixed_floats.next_multiple_of(16) * size_of::<f32>();
        self.slot_end.bytes_per_draft += floats_per_draft.next_multiple_of(16) * size_of::<f32>();
        place
    }

    /// Checks that `span` may be written, and extends its state unless it is tentative.
    pub fn begin(&mut self, pool: &Pool, span: &Span<'_>, tentative: bool) -> (Slot, usize) {
        let state = &mut self.states[span.state.0];
        let length = state.length;
        assert!(span.start == length || (tentative && span.start > length), "a span starts at its state's end");
        assert!(span.drafts <= self.limits.drafts && span.drafts < span.rows(), "too many drafts");
        assert!(
            state.full.needs(&self.full, length..span.end()) == 0
                && (tentative || state.windowed.needs(&self.windowed, length..span.end()) == 0)
                && (state.slot.is_some() || self.slots.block_bytes == 0),
            "a span was not reserved"
        );
        self.full.touch(pool, state.full.blocks(length..span.end()));
        self.windowed.touch(pool, state.windowed.blocks(length..span.end()));
        let start = state.slot.map_or(Shared::NULL, |slot| self.slots.address(slot));
        let slot = Slot { start, most_drafts: self.limits.drafts, accepted: length - state.settled };
        if !tentative {
            (state.length, state.settled) = (span.end(), span.end() - span.drafts);
        }
        (slot, length)
    }

    /// Appends the addresses of a state's blocks.
    pub fn list_blocks(&self, state: StateId, windowed: bool, list: &mut Vec<Shared<u8>>) {
        let state = &self.states[state.0];
        list.extend(if windowed { state.windowed.addresses(&self.windowed) } else { state.full.addresses(&self.full) });
    }

    fn used_bytes(&self) -> usize {
        self.full.used_bytes() + self.windowed.used_bytes() + self.slots.used_bytes()
    }

    fn bytes(&self, [full, windowed, slots]: [usize; 3]) -> usize {
        let others = windowed * self.windowed.block_bytes + slots * self.slots.block_bytes;
        full.saturating_mul(self.full.block_bytes).saturating_add(others)
    }

    /// Whether this many more blocks of each kind fit the budget and could be mapped.
    fn provide(&mut self, counts @ [full, windowed, slots]: [usize; 3]) -> bool {
        let Some(room) = self.budget.checked_sub(self.used_bytes().saturating_add(self.bytes(counts))) else {
            return false;
        };
        self.cool_down_to(room);
        self.full.provide(full) && self.windowed.provide(windowed) && self.slots.provide(slots)
    }

    fn cool_down(&mut self) -> bool {
        self.full.cool_down() || self.windowed.cool_down() || self.slots.cool_down()
    }

    /// Freed blocks stay resident for the next sequences, but only within the budget's `room`.
    fn cool_down_to(&mut self, room: usize) {
        while self.full.warm_bytes() + self.windowed.warm_bytes() + self.slots.warm_bytes() > room && self.cool_down() {
        }
    }
}

impl Store for CpuBackend {
    fn set_limits(&mut self, limits: StepLimits) {
        let memory = &mut self.memory;
        assert!(memory.states.is_empty(), "limits are set before any state exists");
        memory.limits = limits;
        memory.slots.block_bytes = memory.slot_end.fixed_bytes + limits.drafts * memory.slot_end.bytes_per_draft;
    }

    fn resumes_anywhere(&self) -> bool {
        self.memory.windowed.block_bytes + self.memory.slots.block_bytes == 0
    }

    fn set_budget(&mut self, bytes: usize) {
        assert!(self.memory.limits.tokens > 0, "limits are set before the budget");
        self.memory.budget = bytes;
        self.memory.cool_down_to(bytes.saturating_sub(self.memory.used_bytes()));
    }

    fn used_bytes(&self) -> usize {
        self.memory.used_bytes()
    }

    fn bytes_for(&self, tokens: usize) -> usize {
        let (memory, blocks) = (&self.memory, tokens.div_ceil(BLOCK));
        let window_blocks = memory.reach.saturating_add(memory.limits.tokens).div_ceil(BLOCK) + 1;
        memory.bytes([blocks, blocks.min(window_blocks), tokens.min(1)])
    }

    fn create(&mut self) -> StateId {
        StateId(self.memory.free_states.pop().unwrap_or_else(|| {
            self.memory.states.push(State::default());
            self.memory.states.len() - 1
        }))
    }

    fn reserve(&mut self, id: StateId, length: usize) -> bool {
        let memory = &mut self.memory;
        let state = &mut memory.states[id.0];
        state.windowed.drop_before(&mut memory.windowed, state.length.saturating_sub(memory.reach));
        let whole = state.length..length;
        let next_step = state.length..length.min(state.length.saturating_add(memory.limits.tokens));
        let needs_slot = state.slot.is_none() && memory.slots.block_bytes > 0 && length > 0;
        let needs = [
            state.full.needs(&memory.full, whole.clone()),
            state.windowed.needs(&memory.windowed, next_step.clone()),
            usize::from(needs_slot),
        ];
        if !memory.provide(needs) {
            return false;
        }
        let state = &mut memory.states[id.0];
        state.full.make_writable(&mut memory.full, &self.device.pool, whole);
        state.windowed.make_writable(&mut memory.windowed, &self.device.pool, next_step);
        if needs_slot {
            state.slot = Some(memory.slots.take_filled(&self.device.pool, None));
        }
        true
    }

    fn resumable(&self, id: StateId, position: usize) -> usize {
        let state = &self.memory.states[id.0];
        let position = position.min(state.length);
        let recurrent_layers_can = state.slot.is_none() || position >= state.settled;
        let window_layers_can = position.saturating_sub(self.memory.reach) >= state.windowed.first_position();
        if recurrent_layers_can && window_layers_can { position } else { 0 }
    }

    fn fork(&mut self, id: StateId, position: usize) -> Option<StateId> {
        assert_eq!(self.resumable(id, position), position);
        if position == 0 {
            return Some(self.create());
        }
        let slots = usize::from(self.memory.states[id.0].slot.is_some());
        let fork = self.memory.provide([0, 0, slots]).then(|| self.create())?;
        let memory = &mut self.memory;
        let state = &memory.states[id.0];
        memory.states[fork.0] = State {
            length: position,
            settled: state.settled.min(position),
            full: state.full.share(&mut memory.full, 0..position),
            windowed: state.windowed.share(&mut memory.windowed, position.saturating_sub(memory.reach)..position),
            slot: state.slot.map(|slot| memory.slots.take_filled(&self.device.pool, Some(slot))),
        };
        Some(fork)
    }

    fn truncate(&mut self, id: StateId, position: usize) {
        assert_eq!(self.resumable(id, position), position);
        let memory = &mut self.memory;
        let state = &mut memory.states[id.0];
        (state.length, state.settled) = (position, state.settled.min(position));
        state.full.drop_from(&mut memory.full, position);
        state.windowed.drop_from(&mut memory.windowed, position);
        if let Some(slot) = state.slot.take_if(|_| position == 0) {
            memory.slots.let_go(slot);
        }
    }

    fn shelve(&mut self, id: StateId) {
        self.truncate(id, self.memory.states[id.0].length);
        let memory = &mut self.memory;
        let state = &mut memory.states[id.0];
        state.windowed.drop_before(&mut memory.windowed, state.settled.saturating_sub(memory.reach));
    }

    fn prepare_while_idle(&mut self) -> bool {
        let memory = &mut self.memory;
        let room = memory.budget - memory.used_bytes();
        memory.full.warm_up(&self.device.pool, room)
    }

    fn shrink_while_idle(&mut self) -> bool {
        self.memory.cool_down()
    }

    fn release(&mut self, id: StateId) {
        self.truncate(id, 0);
        self.memory.free_states.push(id.0);
    }
}
