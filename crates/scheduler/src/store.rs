//! What the scheduler needs from the memory of sequences.

/// The memory of every sequence, under one budget.
///
/// A state has a length, the positions that steps have written, and a reservation at least as long.
pub trait Store {
    /// A handle to one sequence's memory.
    type State: Copy;

    /// Whether a state can resume at every position. If not, it is only sure to resume at zero, at its end, and among
    /// its last span's drafts.
    fn resumes_anywhere(&self) -> bool;

    /// A state of length zero, which costs nothing.
    fn create(&mut self) -> Self::State;

    /// Makes room for `state` to be written up to `length`. Returns false, and changes nothing, if that does not fit.
    /// It is called before each of the state's steps, and may need more memory each time.
    fn reserve(&mut self, state: Self::State, length: usize) -> bool;

    /// The last position at or before `position`, and within the state's length, from which it can resume.
    fn resumable(&self, state: Self::State, position: usize) -> usize;

    /// An independent state that holds `state` up to a resumable `position`, or `None` if that does not fit.
    fn fork(&mut self, state: Self::State, position: usize) -> Option<Self::State>;

    /// Rolls `state` back to a resumable `position` and gives up the reservation beyond it.
    fn truncate(&mut self, state: Self::State, position: usize);

    /// Sets aside the memory that encoding an image takes, or returns false if states use too much for that. It is
    /// called before each step while a running sequence lacks an image.
    fn reserve_for_images(&mut self) -> bool {
        true
    }

    /// Says that `state` has stopped running and is kept for reuse.
    fn shelve(&mut self, state: Self::State);

    /// Frees `state`.
    fn release(&mut self, state: Self::State);
}
