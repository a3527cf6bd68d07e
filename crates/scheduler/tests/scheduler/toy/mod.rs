//! A toy model that drives a scheduler as an engine would, and checks every step.

mod store;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::num::NonZeroUsize;
use std::ops::Range;

use russet_scheduler::{Input, Limits, Partition, Request, Scheduler, SequenceId, Step};
pub use store::ToyStore;

pub fn limits(step_tokens: usize, step_outputs: usize, sequences: usize, cache_entries: usize) -> Limits {
    let size = |size| NonZeroUsize::new(size).unwrap();
    Limits {
        step_tokens: size(step_tokens),
        image_step_tokens: size(step_tokens),
        step_outputs: size(step_outputs),
        sequences: size(sequences),
        cache_entries,
    }
}

/// The model: the next token depends on every token before it.
fn next_token(tokens: &[u32]) -> u32 {
    tokens.iter().fold(1_u32, |hash, token| hash.wrapping_mul(31).wrapping_add(*token)) % 1009
}

struct Job {
    /// The prompt, and all that the model generates from it.
    tokens: Vec<u32>,
    prompt: usize,
    partition: Partition,
    /// The position that must be the next output.
    next_output: usize,
    images: Vec<Range<usize>>,
    /// The images that it has been supplied with since it last started.
    supplied: Vec<usize>,
}

/// An output row: the sequence, the position, and the model's token there.
type Row = (SequenceId, usize, u32);

pub struct Toy {
    pub scheduler: Scheduler<ToyStore>,
    limits: Limits,
    /// Whether each step is planned before the previous one is collected.
    ahead: bool,
    jobs: BTreeMap<SequenceId, Job>,
    in_flight: Vec<Row>,
    next_id: SequenceId,
    paused: BTreeSet<SequenceId>,
    /// With this, decoding sequences get drafts, which go wrong at random.
    pub drafter: Option<fastrand::Rng>,
    /// Every image that was supplied, by sequence and index.
    pub supplied: Vec<(SequenceId, usize)>,
}

impl Toy {
    pub fn new(store: ToyStore, limits: Limits, ahead: bool) -> Self {
        let scheduler = Scheduler::new(store, limits);
        Self {
            scheduler,
            limits,
            ahead,
            jobs: BTreeMap::new(),
            in_flight: Vec::new(),
            next_id: 0,
            paused: BTreeSet::new(),
            drafter: None,
            supplied: Vec::new(),
        }
    }

    /// Returns the prompt and all that will be generated.
    pub fn add(&mut self, prompt: Vec<u32>, max_tokens: usize, first_output: Option<usize>) -> Vec<u32> {
        self.add_request(Request { prompt, max_tokens, first_output, ..Request::default() })
    }

    pub fn add_request(&mut self, request: Request) -> Vec<u32> {
        let Request { prompt, max_tokens, first_output, images, partition, .. } = request.clone();
        let mut tokens = prompt.clone();
        (0..max_tokens).for_each(|_| tokens.push(next_token(&tokens)));
        let next_output = first_output.unwrap_or(usize::MAX).min(prompt.len() - 1);
        self.jobs.insert(
            self.next_id,
            Job { tokens: tokens.clone(), prompt: prompt.len(), partition, next_output, images, supplied: vec![] },
        );
        self.scheduler.add(self.next_id, request);
        self.next_id += 1;
        tokens
    }

    pub fn live(&self) -> Vec<SequenceId> {
        self.jobs.keys().copied().collect()
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.jobs.remove(&id);
        self.paused.remove(&id);
        self.scheduler.finish(id);
    }

    pub fn pause(&mut self, id: SequenceId) {
        self.paused.insert(id);
        self.scheduler.pause(id);
    }

    pub fn resume_all(&mut self) {
        std::mem::take(&mut self.paused).into_iter().for_each(|id| self.scheduler.resume(id));
    }

    pub fn step(&mut self) -> Step<usize> {
        let missing = self.scheduler.missing_images().next();
        if let Some((id, image)) = missing {
            self.scheduler.supply_image(id);
            self.jobs.get_mut(&id).unwrap().supplied.push(image);
            self.supplied.push((id, image));
        }
        let mut step = self.scheduler.schedule();
        step.preempted.iter().for_each(|id| self.jobs.get_mut(id).unwrap().supplied.clear());
        if !self.ahead {
            (0..step.spans.len()).for_each(|span| self.draft(&mut step, span));
        }
        let rows = self.run(&step);
        self.check_budgets(&step);
        let moved = missing.is_some() || step.spans.len() + step.admitted.len() + step.too_long.len() > 0;
        assert!(
            moved || !self.in_flight.is_empty() || self.jobs.len() == self.paused.len() || !step.preempted.is_empty()
        );
        assert!(step.spans.iter().all(|span| !self.paused.contains(&span.id)));
        step.too_long.iter().for_each(|id| drop(self.jobs.remove(id)));
        let collected = if self.ahead { std::mem::replace(&mut self.in_flight, rows) } else { rows };
        collected.into_iter().for_each(|row| self.collect(row));
        for span in step.spans.iter().filter(|span| span.drafts > 0 && self.jobs.contains_key(&span.id)) {
            self.scheduler.settle(span.id);
        }
        assert_eq!(self.scheduler.running() + self.scheduler.waiting() + self.paused.len(), self.jobs.len());
        step
    }

    /// Steps until every sequence has ended.
    pub fn drain(&mut self) -> Vec<Step<usize>> {
        self.resume_all();
        let mut steps = Vec::new();
        while !self.jobs.is_empty() {
            steps.push(self.step());
            assert!(steps.len() < 100_000, "sequences {:?} starve", self.live());
        }
        steps
    }

    fn draft(&mut self, step: &mut Step<usize>, span: usize) {
        let Some(random) = &mut self.drafter else { return };
        let count = self.scheduler.reserve_drafts(step, span, random.usize(..6));
        if count > 0 {
            let right = &self.jobs[&step.spans[span].id].tokens[step.spans[span].positions.end..][..count];
            let drafts: Vec<_> = right.iter().map(|token| token + u32::from(random.u8(..4) == 0)).collect();
            self.scheduler.add_drafts(step, span, &drafts);
        }
    }

    /// The output rows of `step`, up to each span's first wrong draft.
    fn run(&mut self, step: &Step<usize>) -> Vec<Row> {
        let mut rows = Vec::new();
        for span in &step.spans {
            let input = match span.input.clone() {
                Input::Tokens(range) => step.tokens[range].to_vec(),
                Input::Pending(row) => vec![self.in_flight[row].2],
            };
            self.scheduler.store().assert_within(span.state, self.jobs[&span.id].partition);
            let held = self.scheduler.store().write(span.state, span.positions.start, &input, span.drafts);
            let Job { tokens, images, supplied, .. } = &self.jobs[&span.id];
            let right = held.iter().zip(tokens).take_while(|(a, b)| a == b).count();
            assert!(right >= span.positions.end - span.drafts, "a state holds its own tokens");
            let touched = |image: &Range<usize>| image.start < span.positions.end && span.positions.start < image.end;
            assert!((0..images.len()).all(|index| !touched(&images[index]) || supplied.contains(&index)));
            rows.extend(
                (span.output_positions().start..right)
                    .map(|position| (span.id, position, next_token(&held[..=position]))),
            );
        }
        rows
    }

    fn check_budgets(&mut self, step: &Step<usize>) {
        assert!(step.spans.iter().all(|span| !span.positions.is_empty() && span.outputs <= span.positions.len()));
        assert_eq!(step.spans.iter().map(|span| span.id).collect::<HashSet<_>>().len(), step.spans.len());
        assert!(step.rows() <= self.limits.step_tokens.max(self.limits.image_step_tokens).get());
        assert!(step.spans.iter().map(|span| span.outputs).sum::<usize>() <= self.limits.step_outputs.get());
        let running = self.scheduler.running();
        assert!(running <= self.limits.sequences.get());
        assert!(self.scheduler.store().live_states() <= running + self.limits.cache_entries);
    }

    fn collect(&mut self, (id, position, token): Row) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        assert_eq!(position, job.next_output, "each output comes once, in order");
        job.next_output += 1;
        if job.next_output >= job.prompt {
            if job.tokens.len() > job.prompt {
                self.scheduler.push(id, token);
            }
            if job.next_output + 1 >= job.tokens.len() {
                self.cancel(id);
            }
        }
    }
}

pub fn computed_tokens(steps: &[Step<usize>]) -> usize {
    steps.iter().map(Step::rows).sum()
}
