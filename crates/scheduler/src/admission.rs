//! Starting waiting sequences, each from the longest prefix that is already computed.

use crate::cache::{Hit, Prefix};
use crate::sequence::Running;
use crate::step::Plan;
use crate::{Scheduler, Store};

/// Once a step would repeat this many tokens that another sequence is about to compute, waiting for it is cheaper.
const WORTH_WAITING: usize = 16;

enum Source<State> {
    Nothing,
    Cached(Hit),
    Running(State),
}

/// The best start for a sequence.
struct Reuse<State> {
    source: Source<State>,
    /// The tokens that `source` supplies.
    position: usize,
}

impl<S: Store> Scheduler<S> {
    /// Starts the oldest waiting sequences while the step, the slots and the memory last.
    pub(crate) fn admit(&mut self, plan: &mut Plan<S::State>) {
        // The first `deferred` of the queue wait for a shared prefix, and keep their slots meanwhile.
        let (mut deferred, mut repeated) = (0, 0);
        while !self.stalled
            && self.running.len() + deferred < self.limits.sequences.get()
            && let Some(sequence) = self.waiting.get(deferred)
            && let room @ 1.. = plan.room_for(sequence)
        {
            let reuse = self.find_reuse(sequence.reusable(), plan);
            let repeats = self.coming(self.waiting[deferred].reusable(), plan).saturating_sub(reuse.position);
            if repeated + repeats >= WORTH_WAITING {
                deferred += 1;
                continue;
            }
            repeated += repeats;
            let state = self.prepare(deferred, &reuse);
            if state.is_none() && !self.running.is_empty() {
                self.stalled = true;
                return;
            }
            let sequence = self.waiting.remove(deferred).expect("it was found above");
            let id = sequence.id;
            let Some(state) = state else {
                plan.step.too_long.push(id);
                continue;
            };
            let points = self.choose_points(&sequence, reuse.position);
            let mut running = Running::new(sequence, state, reuse.position, points);
            running.advance(plan, room);
            plan.step.admitted.push((id, reuse.position));
            self.running.insert(self.running.partition_point(|other| other.sequence.id < id), running);
        }
    }

    fn find_reuse(&self, prefix: Prefix<'_>, plan: &Plan<S::State>) -> Reuse<S::State> {
        let mut reuse = Reuse { source: Source::Nothing, position: 0 };
        if self.limits.cache_entries == 0 {
            return reuse;
        }
        if let Some(hit) = self.cache.find(&self.store, prefix) {
            (reuse.source, reuse.position) = (Source::Cached(hit), hit.position);
        }
        for running in &self.running {
            let written = running.written(plan.number);
            let usable = Prefix { tokens: &prefix.tokens[..written.min(prefix.tokens.len())], ..prefix };
            let Some(shared) = running.sequence.shares(usable, reuse.position) else { continue };
            let position = self.store.resumable(running.state, shared);
            if position > reuse.position {
                (reuse.source, reuse.position) = (Source::Running(running.state), position);
            }
        }
        reuse
    }

    /// The longest part of `prefix` that a running sequence has yet to compute, and that will then be reusable.
    fn coming(&self, prefix: Prefix<'_>, plan: &Plan<S::State>) -> usize {
        let anywhere = self.limits.cache_entries > 0 && self.store.resumes_anywhere();
        let coming = |running: &Running<S::State>| {
            let written = running.written(plan.number);
            let shared = running.sequence.shares(prefix, written)?;
            let kept = if anywhere { Some(shared) } else { running.points.reached_by(shared) };
            kept.filter(|&kept| kept > written)
        };
        self.running.iter().filter_map(coming).max().unwrap_or(0)
    }

    /// A state for `waiting[index]`, with room for all its tokens, so that a prompt seldom preempts.
    fn prepare(&mut self, index: usize, reuse: &Reuse<S::State>) -> Option<S::State> {
        let state = match reuse.source {
            Source::Nothing => self.store.create(),
            Source::Cached(hit) => self.cache.claim(&mut self.store, hit),
            Source::Running(source) => self.cache.fork(&mut self.store, source, reuse.position)?,
        };
        if self.reserve(state, self.waiting[index].tokens.len()) {
            return Some(state);
        }
        match reuse.source {
            // The entry itself may have been taken over or evicted by now.
            Source::Cached(_) => self.cache.insert(&mut self.store, self.waiting[index].prefix(reuse.position), state),
            _ => self.store.release(state),
        }
        None
    }
}
