//! Resume points. Where states cannot resume at every position, spans end at a few, and the cache gets a fork there.
//!
//! A point costs a step and a copy of the recurrent state, so they go only where another prompt is likely to part.

use crate::cache::Prefix;
use crate::sequence::{Running, Sequence};
use crate::{Scheduler, Store};

/// A point that would save fewer tokens than this is left out, unless a repeat or the next turn needs it.
const LEAST_SAVING: usize = 16;

/// The most points that a sequence has ahead of it.
const MOST_POINTS: usize = 12;

/// A long prompt also gets up to this many points at regular distances, which are at least [`LEAST_STRIDE`].
const SPARSE_POINTS: usize = 4;
const LEAST_STRIDE: usize = 512;

/// Positions in ascending order.
#[derive(Debug, Default)]
pub(crate) struct Points(Vec<usize>);

impl Points {
    pub(crate) fn first(&self) -> Option<usize> {
        self.0.first().copied()
    }

    /// The last point at or before `position`.
    pub(crate) fn reached_by(&self, position: usize) -> Option<usize> {
        self.0.iter().copied().rfind(|&point| point <= position)
    }

    /// Adds `position` if it is `saving` tokens past both the point before it and `reused`, which is at hand already.
    fn offer(&mut self, position: usize, reused: usize, saving: usize) {
        if position >= self.reached_by(position).unwrap_or(0).max(reused) + saving && self.0.len() < MOST_POINTS {
            self.0.insert(self.0.partition_point(|&point| point < position), position);
        }
    }
}

impl<S: Store> Scheduler<S> {
    /// The points of a sequence that starts with `reused` tokens.
    pub(crate) fn choose_points(&self, sequence: &Sequence, reused: usize) -> Points {
        let mut points = Points::default();
        if self.limits.cache_entries == 0 || self.store.resumes_anywhere() {
            return points;
        }
        // A repeat needs the logits of the last token, so it can reuse no more than this.
        let reusable = sequence.prefix(sequence.prompt_length - 1);
        let (last, marks) = (reusable.tokens.len(), &sequence.marks[..]);
        for &position in marks.last().into_iter().chain([&last]) {
            points.offer(position.min(last), reused, 1);
        }
        let others = self.waiting.iter().take(self.limits.sequences.get());
        let mut partings: Vec<_> = others.filter_map(|other| sequence.shares(other.reusable(), reused)).collect();
        partings.push(self.cache.longest_shared(reusable));
        partings.sort_unstable();

        let turns = marks.first().into_iter().chain(marks.iter().nth_back(1)).copied();
        let stride = LEAST_STRIDE.max(last.div_ceil(SPARSE_POINTS).next_power_of_two());
        for position in turns.chain(partings).chain((0..last).step_by(stride)) {
            points.offer(position.min(last), reused, LEAST_SAVING);
        }
        points
    }

    /// Asks the running sequences to stop where a new prompt's `prefix` parts from them, if they have not passed it.
    pub(crate) fn ask_for_points(&mut self, prefix: Prefix<'_>) {
        for running in self.running.iter_mut().filter(|running| running.points.first().is_some()) {
            if let Some(shared) = running.sequence.shares(prefix, running.computed) {
                let reused = self.cache.find(&self.store, prefix).map_or(0, |hit| hit.position);
                running.points.offer(shared, reused, LEAST_SAVING);
            }
        }
    }

    /// Caches a fork of each sequence that stands at a point. Older entries make way for it, but no running sequence.
    pub(crate) fn keep_points(&mut self) {
        for Running { sequence, state, computed, points, .. } in &mut self.running {
            if points.first() == Some(*computed) {
                points.0.remove(0);
                if let Some(fork) = self.cache.fork(&mut self.store, *state, *computed) {
                    self.cache.insert(&mut self.store, sequence.prefix(*computed), fork);
                }
            }
        }
    }
}
