//! Prompts that wait for the rows of their images.

use crate::step::Plan;
use crate::{Scheduler, SequenceId, Store};

impl<S: Store> Scheduler<S> {
    /// The next image that each running sequence lacks, by its index in the request; oldest sequence first.
    ///
    /// An image that lies wholly in a reused prefix never appears. After a preemption, others may appear again.
    pub fn missing_images(&self) -> impl Iterator<Item = (SequenceId, usize)> {
        let lacking = self.running.iter().filter(|running| running.next_image < running.sequence.images.len());
        lacking.map(|running| (running.sequence.id, running.next_image))
    }

    /// Lets a running sequence go on through the image that it lacks.
    ///
    /// # Panics
    /// If the sequence is not running.
    pub fn supply_image(&mut self, id: SequenceId) {
        let index = self.index(id);
        self.running[index].next_image += 1;
    }

    /// Counts work that costs as much as `tokens` against what prompts get in the next step.
    pub fn charge(&mut self, tokens: usize) {
        self.charged += tokens;
    }

    /// Frees memory for the oldest missing image, at the cost of the cache and then of younger sequences. If that is
    /// not enough, the image waits for older ones to end, and nothing is admitted meanwhile.
    pub(crate) fn make_room_for_image(&mut self, plan: &mut Plan<S::State>) {
        let Some((id, _)) = self.missing_images().next() else { return };
        while !self.store.reserve_for_images() {
            if !self.cache.evict(&mut self.store) {
                self.stalled = true;
                let Some(youngest) = self.running.pop_if(|running| running.sequence.id > id) else { return };
                self.preempt(youngest, plan);
            }
        }
    }
}
