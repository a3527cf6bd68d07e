//! The engine's loop.

mod commands;
mod failures;
mod pauses;
mod results;

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, PoisonError};

use russet_kernels::Encoder;
use russet_scheduler::SequenceId;
use tokio::sync::watch;

use self::pauses::Pauses;
use crate::device::{Scheduler, Step};
use crate::guide::Watchdog;
use crate::handle::{Command, Shared};
use crate::images::{Failure, Images};
use crate::job::{Job, Jobs};
use crate::load::Loaded;
use crate::outbox::Outbox;
use crate::runner::Flight;
use crate::speculation::Speculator;
use crate::{Capabilities, Counters};

pub(crate) struct Worker<B: Encoder> {
    /// Dropped first, so that health fails before any request does.
    _life: watch::Sender<()>,
    /// Dropped before the backend that holds its tensors.
    images: Option<Images<B>>,
    scheduler: Scheduler<B>,
    speculator: Speculator,
    capabilities: Capabilities,
    /// The same sequences as the scheduler holds.
    jobs: Jobs,
    pauses: Pauses,
    /// The number of failed steps when the backend was last seen to work.
    survived_failures: u64,
    outbox: Outbox,
    counters: Counters,
    shared: Arc<Shared>,
    /// The way to its own inbox, for the threads that decode images and find slow masks.
    commands: Sender<Command>,
    watchdog: Watchdog,
}

impl<B: Encoder> Worker<B> {
    pub(crate) fn new(
        loaded: Loaded<B>,
        shared: Arc<Shared>,
        commands: Sender<Command>,
        life: watch::Sender<()>,
    ) -> Self {
        let Loaded { scheduler, speculator, images, capabilities } = loaded;
        let (jobs, outbox, counters) = Default::default();
        Self {
            _life: life,
            images,
            scheduler,
            speculator,
            capabilities,
            jobs,
            pauses: Pauses::default(),
            survived_failures: 0,
            outbox,
            counters,
            shared,
            commands,
            watchdog: Watchdog::default(),
        }
    }

    /// Serves until told to stop, or until the backend is beyond use. A step whose tokens the backend selects stays in
    /// flight while the next is submitted, unless the drafters need those tokens first.
    pub(crate) fn run(mut self, inbox: &Receiver<Command>) {
        let (mut in_flight, mut stuck) = (None::<(Step, Flight<B>)>, false);
        while self.backend_works() && self.receive(inbox, in_flight.is_none() && (stuck || self.is_empty())) {
            let needed =
                in_flight.take_if(|(step, _)| self.speculator.wants_tokens(step, &self.scheduler, &mut self.jobs));
            if needed.is_some_and(|previous| self.collect(previous).is_err()) {
                continue;
            }
            let (encoded, loan) = (self.encode(), self.scheduler.store().loan());
            let step = self.schedule();
            let can_encode = encoded || self.scheduler.store().loan() < loan;
            let decoding = self.images.as_ref().is_some_and(Images::is_decoding);
            let moved = can_encode || step.spans.len() + step.admitted.len() + step.preempted.len() > 0;
            stuck = !moved && in_flight.is_none() && (decoding || self.jobs.values().any(|job| job.guide.is_waiting()));
            let reused: Vec<_> = step.admitted.iter().filter(|(_, cached)| *cached > 0).map(|&(id, _)| id).collect();
            let mut next = self.submit(step, in_flight.is_some());
            if let Some(previous) = in_flight.take()
                && let Err(error) = self.collect(previous)
            {
                self.fail_dependents(next.take(), &reused, &error);
            }
            in_flight = next.take_if(|(_, flight)| flight.can_overlap);
            if let Some(now) = next {
                self.collect(now).ok();
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.scheduler.running() + self.scheduler.waiting() == 0
    }

    /// Does one step's share of the work on images, and returns whether there was any.
    fn encode(&mut self) -> bool {
        let Self { images: Some(images), scheduler, jobs, commands, outbox, counters, .. } = self else { return false };
        let pieces = counters.image_pieces;
        if let Err(Failure(ids, error)) = images.advance(scheduler, jobs, commands, outbox, counters) {
            tracing::error!(%error, requests = ids.len(), "an image could not be encoded");
            ids.into_iter().for_each(|id| self.abort(id, error.0.as_str().into()));
        }
        let encoded = self.counters.image_pieces > pieces;
        if encoded {
            self.speculator.interrupt();
        }
        encoded
    }

    fn schedule(&mut self) -> Step {
        self.give_up_pauses();
        let step = self.scheduler.schedule();
        for id in &step.preempted {
            self.jobs.entry(*id).and_modify(|job| {
                job.preemptions += 1;
                job.release_images(usize::MAX);
            });
            self.counters.preemptions += 1;
        }
        for &(id, cached) in &step.admitted {
            if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.preemptions == 0) {
                job.start(cached, &mut self.outbox, &mut self.counters);
            }
        }
        for &id in &step.too_long {
            self.abort(id, "the backend ran out of memory for this sequence".into());
        }
        self.publish();
        step
    }

    /// Adds drafts to a step and starts it. Returns `None` if it is empty or has failed.
    fn submit(&mut self, mut step: Step, ahead: bool) -> Option<(Step, Flight<B>)> {
        if step.spans.is_empty() {
            return None;
        }
        if !ahead {
            let drafted = self.speculator.draft(&mut step, &mut self.scheduler, &mut self.jobs, &mut self.counters);
            drafted.inspect_err(|error| self.fail(&step, error)).ok()?;
        }
        self.counters.steps += 1;
        self.counters.steps_ahead += u64::from(ahead);
        self.counters.computed_tokens += step.rows() as u64;
        let flight = self.scheduler.store().submit(&step, &self.jobs);
        let flight = flight.inspect_err(|error| self.fail(&step, error)).ok()?;
        for span in &step.spans {
            self.jobs.entry(span.id).and_modify(|job| job.release_images(span.positions.end));
        }
        Some((step, flight))
    }

    /// Frees a request's place in the queue, if it still has one.
    fn close(&mut self, id: SequenceId) -> Option<Job> {
        let job = self.jobs.remove(&id)?;
        self.shared.live_requests.fetch_sub(usize::from(!job.paused), Ordering::AcqRel);
        self.counters.paused -= usize::from(job.paused);
        Some(job)
    }

    /// Shows the counters to other threads, and then the events that they count.
    fn publish(&mut self) {
        let (counters, running, tokens) =
            (&mut self.counters, self.scheduler.running(), self.scheduler.running_tokens());
        (counters.running, counters.waiting) = (running, self.scheduler.waiting());
        let device = self.scheduler.store();
        counters.used_bytes = device.used_bytes() + self.images.as_ref().map_or(0, Images::used_bytes);
        let average_bytes = device.runner.backend.bytes_for(tokens / running.max(1));
        counters.running_bytes = counters.used_bytes.min(running * average_bytes);
        counters.peak_bytes = counters.peak_bytes.max(counters.used_bytes);
        *self.shared.counters.lock().unwrap_or_else(PoisonError::into_inner) = *counters;
        self.outbox.send();
    }
}
