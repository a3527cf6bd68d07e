//! Steps that fail, and telling a bad step from a broken backend.

use std::sync::Arc;
use std::time::Duration;

use russet_kernels::{Encoder, Error};
use russet_scheduler::SequenceId;

use super::Worker;
use crate::Event;
use crate::device::Step;
use crate::runner::Flight;
use crate::speculation::DraftModel;

/// The wait before each probe of a backend whose step has failed.
const PROBE_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(100), Duration::from_secs(1)];

impl<B: Encoder> Worker<B> {
    /// Fails the requests of `step`. The cache goes too: states of a step in flight may have reached it.
    pub(super) fn fail(&mut self, step: &Step, error: &Error) {
        tracing::error!(%error, requests = step.spans.len(), "a step failed");
        let message: Arc<str> = error.0.as_str().into();
        step.spans.iter().for_each(|span| self.abort(span.id, Arc::clone(&message)));
        self.abort_lost(error);
        self.scheduler.clear_cache();
        self.counters.failed_steps += 1;
        self.speculator.interrupt();
        self.publish();
    }

    /// Fails what was built on a failed step: the next one, and the sequences that may have forked its states.
    pub(super) fn fail_dependents(&mut self, next: Option<(Step, Flight<B>)>, reused: &[SequenceId], error: &Error) {
        if let Some((step, flight)) = next {
            self.scheduler.store().runner.collect(flight).ok();
            self.fail(&step, error);
        }
        reused.iter().for_each(|&id| self.abort(id, error.0.as_str().into()));
        self.publish();
    }

    /// Fails the sequences that sat a step out, and lost their memory with it.
    fn abort_lost(&mut self, error: &Error) {
        self.scheduler.store().draft_model.iter_mut().for_each(DraftModel::release_lost);
        for (id, state) in self.scheduler.states().collect::<Vec<_>>() {
            if self.scheduler.store().runner.backend.is_lost(state) {
                self.abort(id, error.0.as_str().into());
            }
        }
    }

    pub(super) fn abort(&mut self, id: SequenceId, message: Arc<str>) {
        self.scheduler.abort(id);
        if let Some(job) = self.close(id) {
            self.outbox.post(&job.address, Event::Failed(message));
        }
    }

    /// After a failed step, which leaves none in flight, probes the backend. Counting failed steps instead would let one
    /// request that fails each time it is retried stop the engine.
    pub(super) fn backend_works(&mut self) -> bool {
        let failures = self.counters.failed_steps;
        if std::mem::replace(&mut self.survived_failures, failures) == failures {
            return true;
        }
        let works = PROBE_DELAYS.into_iter().any(|delay| {
            std::thread::sleep(delay);
            self.scheduler.store().runner.probe().inspect_err(|error| self.abort_lost(error)).is_ok()
        });
        if !works {
            tracing::error!("the backend cannot run even one token any more, so the engine stops");
        }
        self.speculator.interrupt();
        works
    }
}
