//! From a step's rows to its requests' tokens and events.

use russet_kernels::{Encoder, Error, Output};
use russet_scheduler::SequenceId;

use super::Worker;
use crate::Event;
use crate::device::Step;
use crate::job::{Failure, Outcome};
use crate::outbox::Outbox;
use crate::runner::{Flight, Rows};

impl<B: Encoder> Worker<B> {
    /// Waits for a step and hands its rows to their requests, or else fails those.
    pub(super) fn collect(&mut self, (step, flight): (Step, Flight<B>)) -> Result<(), Error> {
        let output = self.scheduler.store().runner.collect(flight).inspect_err(|error| self.fail(&step, error))?;
        let rows = match &output {
            Output::Logits(logits) => Rows::Logits(logits.as_ref(), self.capabilities.vocab_size),
            Output::Tokens(tokens) => Rows::Tokens(tokens),
        };
        self.absorb(&step, rows);
        self.pause_slow_readers();
        self.publish();
        self.speculator.lap(&step);
        Ok(())
    }

    /// The backend's threads share the rows of each prompt that is scored, and then the sequences.
    fn absorb(&mut self, step: &Step, mut rows: Rows<'_>) {
        let mut parts = Vec::with_capacity(step.spans.len());
        for span in &step.spans {
            let mut own_rows = rows.split_off(span.outputs);
            // A request may have ended while the step was in flight.
            let Some(job) = self.jobs.get(&span.id) else { continue };
            let runner = &self.scheduler.store().runner;
            match job.score_prompt(span.output_positions(), &mut own_rows, runner, &mut self.outbox) {
                Ok(()) => parts.push((span, own_rows)),
                Err(error) => self.abort(span.id, error.to_string().into()),
            }
        }
        parts.sort_unstable_by_key(|(span, _)| span.id);
        let (Some((first, _)), Some((last, _))) = (parts.first(), parts.last()) else { return };
        let part = |id: &SequenceId| Some(parts[parts.binary_search_by_key(id, |(span, _)| span.id).ok()?]);
        let work = self.jobs.range_mut(first.id..=last.id).filter_map(|(id, job)| Some((job, part(id)?)));
        let results = self.scheduler.store().runner.share(work.collect(), |(job, (span, rows)), scratch| {
            let mut outbox = Outbox::default();
            (job.absorb(span.output_positions(), step.drafts(span), rows, scratch, &mut outbox), outbox)
        });
        for ((span, _), (result, outbox)) in parts.iter().zip(results) {
            self.outbox.append(outbox);
            self.conclude(span.id, span.drafts, result);
        }
    }

    fn conclude(&mut self, id: SequenceId, drafts: usize, result: Result<Outcome, Failure>) {
        match result {
            Ok(outcome) => {
                self.jobs.entry(id).and_modify(|job| job.history.record(drafts, outcome.accepted, &mut self.counters));
                self.advance(id, outcome, drafts > 0);
            }
            Err(error) => self.abort(id, error.to_string().into()),
        }
    }

    /// Tells the scheduler of a sequence's new tokens, and of its end.
    pub(super) fn advance(&mut self, id: SequenceId, outcome: Outcome, had_drafts: bool) {
        outcome.tokens.iter().for_each(|&token| self.scheduler.push(id, token));
        self.counters.generated_tokens += outcome.tokens.len() as u64;
        self.scheduler.hold(id, self.jobs[&id].guide.is_waiting());
        if had_drafts {
            self.scheduler.settle(id);
        }
        if let Some(reason) = outcome.finish
            && let Some(job) = self.close(id)
        {
            self.scheduler.finish(id);
            self.outbox.post(&job.address, Event::Finished { reason, preemptions: job.preemptions });
        }
    }
}
