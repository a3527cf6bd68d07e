//! A model on its backend, with failures contained.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use russet_kernels::{Backend, Batch, Error, Input, NO_TOKEN, Output, Result, Selection, Span};
use russet_model::Model;
use russet_sampling::{Draw, Scratch};

const GREEDY: Draw = Draw { temperature: 0.0, top_k: None, top_p: 1.0, min_p: 0.0, uniform: 0.0 };

/// The result of a span, or of a whole step.
#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    /// `[rows, vocabulary]`.
    Logits(&'a [f32], usize),
    /// What the backend selected.
    Tokens(&'a [u32]),
}

impl Rows<'_> {
    /// Takes the first `count` rows.
    pub(crate) fn split_off(&mut self, count: usize) -> Self {
        const CHECKED: &str = "the runner checked the number of rows";
        match self {
            Self::Logits(logits, width) => Self::Logits(logits.split_off(..count * *width).expect(CHECKED), *width),
            Self::Tokens(tokens) => Self::Tokens(tokens.split_off(..count).expect(CHECKED)),
        }
    }
}

/// A step that has been submitted.
pub(crate) struct Flight<B: Backend> {
    pending: B::Pending,
    outputs: usize,
    /// Whether the next step need not wait: the backend selects this one's tokens, and it has no drafts to roll back.
    pub(crate) can_overlap: bool,
}

pub(crate) struct Runner<B: Backend> {
    model: Model<B>,
    pub(crate) backend: B,
    pub(crate) vocab_size: usize,
    pub(crate) pipelined: bool,
}

impl<B: Backend> Runner<B> {
    pub(crate) fn new(model: Model<B>, backend: B, vocab_size: usize) -> Self {
        Self { pipelined: backend.profile().pipelined, model, backend, vocab_size }
    }

    /// Starts `batch`. With a selection for every output row, it will yield tokens.
    pub(crate) fn submit(&mut self, batch: &Batch<'_>) -> Result<Flight<B>> {
        let pending = contain(|| self.model.submit(&mut self.backend, batch))?;
        let can_overlap = batch.selections.is_some() && batch.spans.iter().all(|span| span.drafts == 0);
        Ok(Flight { pending, outputs: batch.outputs(), can_overlap })
    }

    /// Waits for a step. Its result has the rows that were asked for.
    pub(crate) fn collect(&mut self, flight: Flight<B>) -> Result<Output<B::Logits>> {
        let output = contain(|| self.backend.collect(flight.pending))?;
        let is_token = |&token: &u32| (token as usize) < self.vocab_size || token == NO_TOKEN;
        let sound = match &output {
            Output::Logits(logits) => logits.as_ref().len() == flight.outputs * self.vocab_size,
            Output::Tokens(tokens) => tokens.len() == flight.outputs && tokens.iter().all(is_token),
        };
        if sound { Ok(output) } else { Err(Error("the backend's output does not match the batch".into())) }
    }

    /// Runs one token of no sequence, to see whether the backend still works. Without memory for it, that is assumed.
    pub(crate) fn probe(&mut self) -> Result<()> {
        let state = self.backend.create();
        let spans = [Span::new(state, 0, Input::Tokens(&[0]), 1)];
        let result = if self.backend.reserve(state, 1) { self.guess(&spans, false).map(drop) } else { Ok(()) };
        self.backend.release(state);
        result
    }

    /// Runs `spans`, and gives the likeliest token of each output row. A row that has none gives token zero.
    pub(crate) fn guess(&mut self, spans: &[Span<'_>], tentative: bool) -> Result<Vec<u32>> {
        let batch = Batch { spans, selections: None, tentative };
        let selections = vec![selection(GREEDY); batch.outputs()];
        let flight = self.submit(&Batch { selections: self.pipelined.then_some(&selections), ..batch })?;
        Ok(match self.collect(flight)? {
            Output::Tokens(tokens) => {
                tokens.into_iter().map(|token| if token == NO_TOKEN { 0 } else { token }).collect()
            }
            Output::Logits(logits) => {
                let rows = logits.as_ref().chunks_exact(self.vocab_size).collect();
                self.share(rows, |row, scratch| GREEDY.pick(row, scratch).unwrap_or(0))
            }
        })
    }

    /// Maps `items` on the backend's threads, which are idle between steps.
    pub(crate) fn share<T: Send, R: Send>(&self, items: Vec<T>, work: impl Fn(T, &mut Scratch) -> R + Sync) -> Vec<R> {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        const ONCE: &str = "a backend runs each task once";
        let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.backend.share_work(slots.len(), &|index| {
            let (item, result) = &mut *slots[index].try_lock().expect(ONCE);
            *result = item.take().map(|item| SCRATCH.with_borrow_mut(|scratch| work(item, scratch)));
        });
        slots.into_iter().map(|slot| slot.into_inner().ok().and_then(|(_, result)| result).expect(ONCE)).collect()
    }
}

pub(crate) fn selection(Draw { temperature, top_k, top_p, min_p, uniform }: Draw) -> Selection {
    Selection { temperature, top_k, top_p, min_p, uniform }
}

/// Turns a panic into an error. A backend stays usable after either.
pub(crate) fn contain<T>(operation: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error(format!("the backend panicked: {}", message.unwrap_or("no message"))))
    })
}
