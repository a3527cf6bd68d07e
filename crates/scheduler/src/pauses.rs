//! Sequences that stand aside for as long as the caller says, holding neither a slot nor memory.

use crate::step::Plan;
use crate::{Scheduler, SequenceId, Store};

impl<S: Store> Scheduler<S> {
    /// Takes a sequence out of the queue or, if it is running, has the next step preempt it. It can still be pushed to
    /// and finished. An unknown id is ignored.
    pub fn pause(&mut self, id: SequenceId) {
        if let Ok(index) = self.find_running(id) {
            self.running[index].paused = true;
        } else if let Some(sequence) = self.take_waiting(id) {
            self.paused.insert(id, sequence);
        }
    }

    /// Lets a paused sequence go on, from what the prefix cache still has of it.
    pub fn resume(&mut self, id: SequenceId) {
        if let Ok(index) = self.find_running(id) {
            self.running[index].paused = false;
        } else if let Some(sequence) = self.paused.remove(&id) {
            self.wait(sequence);
        }
    }

    /// Preempts the running sequences that are paused.
    pub(crate) fn set_aside(&mut self, plan: &mut Plan<S::State>) {
        for running in self.running.extract_if(.., |running| running.paused).collect::<Vec<_>>() {
            let sequence = self.retire(running);
            plan.step.preempted.push(sequence.id);
            self.paused.insert(sequence.id, sequence);
            self.stalled = false;
        }
    }
}
