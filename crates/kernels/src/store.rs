//! The memory of sequences.

/// A handle to one sequence's memory. Its owner passes it to [`Store::release`] exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// The largest spans that will be submitted, which window and recurrent layers must leave room for.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    /// The most tokens in a span.
    pub tokens: usize,
    /// The most drafts in a span.
    pub drafts: usize,
}

/// The memory of every sequence, under one byte budget.
///
/// A state has a length, the positions that submitted steps have written, and a reservation at least as long.
/// [`Store::used_bytes`] counts reservations and padding, and never exceeds the budget.
pub trait Store {
    /// Called once, after the model has loaded and before anything else here.
    fn set_limits(&mut self, limits: StepLimits);

    /// Whether a state can resume at every position. With window or recurrent layers it is only sure to resume at zero,
    /// at its end, and among its last span's drafts; to keep another point, end a span there and fork.
    fn resumes_anywhere(&self) -> bool;

    /// Sets the budget: before any state exists, and perhaps again between steps, to no less than the bytes in use.
    fn set_budget(&mut self, bytes: usize);

    /// The bytes in use. Memory that states share counts once.
    fn used_bytes(&self) -> usize;

    /// The budget with which a state that is alone in the store can always grow to `tokens` positions.
    fn bytes_for(&self, tokens: usize) -> usize;

    /// A state of length zero, which costs nothing.
    fn create(&mut self) -> StateId;

    /// Makes room for `state` to be written up to `length`. Returns false, and changes nothing, if that would exceed
    /// the budget. Called before each of the state's steps, since window layers hold only a step's worth ahead; from
    /// then on the state need not resume before its end.
    fn reserve(&mut self, state: StateId, length: usize) -> bool;

    /// The last position at or before `position`, and within the state's length, from which every layer can resume.
    fn resumable(&self, state: StateId, position: usize) -> usize;

    /// An independent state that holds `state` up to a resumable `position`, or `None` if that would exceed the budget.
    fn fork(&mut self, state: StateId, position: usize) -> Option<StateId>;

    /// Rolls `state` back to a resumable `position` and gives up the reservation beyond it. Never costs memory.
    fn truncate(&mut self, state: StateId, position: usize);

    /// Says that `state` has stopped running and is kept for reuse. It stays fully usable. Never costs memory.
    fn shelve(&mut self, state: StateId);

    /// Does a few milliseconds of work that later steps would otherwise wait for. Returns false once there is none left.
    fn prepare_while_idle(&mut self) -> bool {
        false
    }

    /// Gives a little of its free memory back to the system. Returns false once it would keep the rest.
    fn shrink_while_idle(&mut self) -> bool {
        false
    }

    /// Whether `state` went with a failed step that it was not part of, so that it can only be released.
    fn is_lost(&self, _state: StateId) -> bool {
        false
    }

    /// Frees `state`. A step in flight may still be using it, or may have failed part of the way through it.
    fn release(&mut self, state: StateId);
}
