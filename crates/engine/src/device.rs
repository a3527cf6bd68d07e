//! The models in the scheduler's terms.

use russet_kernels::{Backend, Batch, Input, Result, Span, StateId};
use russet_scheduler as scheduler;

use crate::job::Jobs;
use crate::runner::{Flight, Runner, selection};
use crate::speculation::DraftModel;

pub(crate) type Step = scheduler::Step<StateId>;
pub(crate) type Scheduler<B> = scheduler::Scheduler<Device<B>>;

pub(crate) struct Device<B: Backend> {
    pub(crate) runner: Runner<B>,
    /// Its states follow the runner's through forks, rollbacks and the prefix cache.
    pub(crate) draft_model: Option<DraftModel<B>>,
    /// The runner's own budget.
    own_bytes: usize,
    /// What it may use beyond that, of the memory for images.
    loan: usize,
}

impl<B: Backend> Device<B> {
    pub(crate) fn new(runner: Runner<B>, draft_model: Option<DraftModel<B>>, own_bytes: usize) -> Self {
        Self { runner, draft_model, own_bytes, loan: 0 }
    }

    pub(crate) fn loan(&self) -> usize {
        self.loan
    }

    /// Changes the loan to `bytes`, unless sequences use more than that allows.
    pub(crate) fn lend(&mut self, bytes: usize) -> bool {
        if bytes != self.loan && self.runner.backend.used_bytes() <= self.own_bytes + bytes {
            self.runner.backend.set_budget(self.own_bytes + bytes);
            self.loan = bytes;
        }
        bytes == self.loan
    }

    /// Starts `step`. A pipelined backend selects its tokens if all of its rows are plain.
    pub(crate) fn submit(&mut self, step: &Step, jobs: &Jobs) -> Result<Flight<B>> {
        let draws = step.spans.iter().flat_map(|span| span.output_positions().map(|at| jobs[&span.id].plain_draw(at)));
        let selections: Option<Vec<_>> =
            if self.runner.pipelined { draws.map(|draw| draw.map(selection)).collect() } else { None };

        let images = |span: &scheduler::Span<StateId>| {
            let tokens = if let scheduler::Input::Tokens(range) = &span.input { range.clone() } else { 0..0 };
            Some(jobs[&span.id].images.as_ref()?.span(span.positions.clone(), &step.tokens[tokens]))
        };
        let images: Vec<_> = step.spans.iter().map(images).collect();
        let spans = step.spans.iter().zip(&images).map(|(span, images)| {
            let input = match (span.input.clone(), images) {
                (scheduler::Input::Pending(row), _) => Input::Pending(row),
                (scheduler::Input::Tokens(range), None) => Input::Tokens(&step.tokens[range]),
                (_, Some((tokens, _))) => Input::Tokens(tokens),
            };
            let text = Span { drafts: span.drafts, ..Span::new(span.state, span.positions.start, input, span.outputs) };
            let Some((_, images)) = images else { return text };
            Span { coordinates: images.coordinates(), images: images.rows(), ..text }
        });
        self.runner.submit(&Batch {
            spans: &spans.collect::<Vec<_>>(),
            selections: selections.as_deref(),
            tentative: false,
        })
    }

    pub(crate) fn prepare_while_idle(&mut self) -> bool {
        self.runner.backend.prepare_while_idle()
    }

    pub(crate) fn shrink_while_idle(&mut self) -> bool {
        self.runner.backend.shrink_while_idle() || self.draft_model.as_mut().is_some_and(DraftModel::shrink_while_idle)
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.runner.backend.used_bytes() + self.draft_model.as_ref().map_or(0, DraftModel::used_bytes)
    }
}

impl<B: Backend> scheduler::Store for Device<B> {
    type State = StateId;

    fn resumes_anywhere(&self) -> bool {
        self.runner.backend.resumes_anywhere()
    }

    fn create(&mut self) -> StateId {
        self.runner.backend.create()
    }

    fn reserve(&mut self, state: StateId, length: usize) -> bool {
        self.runner.backend.reserve(state, length)
    }

    fn resumable(&self, state: StateId, position: usize) -> usize {
        self.runner.backend.resumable(state, position)
    }

    fn fork(&mut self, state: StateId, position: usize) -> Option<StateId> {
        let fork = self.runner.backend.fork(state, position)?;
        self.draft_model.iter_mut().for_each(|model| model.fork(state, fork, position));
        Some(fork)
    }

    fn truncate(&mut self, state: StateId, position: usize) {
        self.runner.backend.truncate(state, position);
        self.draft_model.iter_mut().for_each(|model| model.truncate(state, position));
    }

    fn reserve_for_images(&mut self) -> bool {
        self.lend(0)
    }

    fn shelve(&mut self, state: StateId) {
        self.runner.backend.shelve(state);
        self.draft_model.iter_mut().for_each(|model| model.shelve(state));
    }

    fn release(&mut self, state: StateId) {
        self.runner.backend.release(state);
        self.draft_model.iter_mut().for_each(|model| model.release(state));
    }
}
