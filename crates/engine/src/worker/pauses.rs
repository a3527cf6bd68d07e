//! Requests whose readers have fallen behind. They give up their slots, their memory and their places in the queue.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use russet_kernels::Encoder;
use russet_scheduler::SequenceId;

use super::Worker;

/// How long a reader has to catch up.
const PATIENCE: Duration = Duration::from_secs(600);

/// Paused submissions, each with the time at which it is given up; the earliest first.
#[derive(Default)]
pub(super) struct Pauses(VecDeque<(Range<SequenceId>, Instant)>);

impl Pauses {
    pub(super) fn expiry(&self) -> Option<Instant> {
        self.0.front().map(|&(_, expiry)| expiry)
    }
}

impl<B: Encoder> Worker<B> {
    /// Called before a step's events are sent.
    pub(super) fn pause_slow_readers(&mut self) {
        for ids in self.outbox.find_slow_readers() {
            let count = self.set_paused(ids.clone(), true);
            self.shared.live_requests.fetch_sub(count, Ordering::AcqRel);
            self.counters.paused += count;
            self.counters.pauses += count as u64;
            self.pauses.0.extend((count > 0).then(|| (ids, Instant::now() + PATIENCE)));
        }
    }

    /// Fails the oldest once there are too many or their time is over. No step may be planned and not yet submitted.
    pub(super) fn give_up_pauses(&mut self) {
        while let Some((ids, _)) = self.pauses.0.pop_front_if(|(_, expiry)| {
            self.counters.paused > self.capabilities.max_requests || *expiry <= Instant::now()
        }) {
            ids.for_each(|id| self.abort(id, "the reply was given up, because the client stopped reading it".into()));
        }
    }

    /// Takes paused requests back, even into a full queue: they were accepted.
    pub(super) fn resume(&mut self, ids: Range<SequenceId>) {
        self.pauses.0.retain(|(paused, _)| *paused != ids);
        let count = self.set_paused(ids, false);
        self.shared.live_requests.fetch_add(count, Ordering::AcqRel);
        self.counters.paused -= count;
    }

    /// Returns for how many requests that is a change.
    fn set_paused(&mut self, ids: Range<SequenceId>, paused: bool) -> usize {
        let mut count = 0;
        for (&id, job) in self.jobs.range_mut(ids).filter(|(_, job)| job.paused != paused) {
            if paused {
                self.scheduler.pause(id)
            } else {
                self.scheduler.resume(id)
            }
            job.paused = paused;
            count += 1;
        }
        count
    }
}
