//! Drafting with a model: one token for every sequence in each round.

use std::time::Instant;

use russet_kernels::{Backend, Coordinates, Input, Result, Span, StateId};

use super::costs::Costs;
use crate::runner::Runner;

/// One sequence's drafts, as they grow.
pub(super) struct Chain {
    pub state: StateId,
    /// The sequence's newest token, and the drafts so far.
    pub tokens: Vec<u32>,
    /// The position of the newest token, and its rotary coordinate.
    pub start: usize,
    pub coordinate: usize,
    /// The most drafts.
    pub depth: usize,
}

/// What rounds work with, beside their model.
pub(super) struct Rounds<'a> {
    pub costs: &'a mut Costs,
    /// Counts them.
    pub count: &'a mut u64,
}

impl Rounds<'_> {
    /// Extends each chain to its depth, with a head's tentative steps or with a whole model's ordinary ones.
    pub fn extend<B: Backend>(&mut self, runner: &mut Runner<B>, chains: &mut [Chain], tentative: bool) -> Result<()> {
        let mut growing: Vec<_> = chains.iter_mut().collect();
        loop {
            growing.retain(|chain| {
                chain.tokens.len() <= chain.depth
                    && (tentative || runner.backend.reserve(chain.state, chain.start + chain.tokens.len()))
            });
            if growing.is_empty() {
                return Ok(());
            }
            let spans = growing.iter().map(|chain| {
                let drafted = chain.tokens.len() - 1;
                let span = Span::new(chain.state, chain.start + drafted, Input::Tokens(&chain.tokens[drafted..]), 1);
                Span { coordinates: Coordinates::From(chain.coordinate + drafted), ..span }
            });
            let guesses = self.run(runner, &spans.collect::<Vec<_>>(), tentative)?;
            growing.iter_mut().zip(guesses).for_each(|(chain, guess)| chain.tokens.push(guess));
        }
    }

    /// One round, which gives a guess for each output row.
    pub fn run<B: Backend>(&mut self, runner: &mut Runner<B>, spans: &[Span<'_>], tentative: bool) -> Result<Vec<u32>> {
        let started = Instant::now();
        let guesses = runner.guess(spans, tentative)?;
        // Catching up on a prompt is paid once, and says nothing about the next round.
        if spans.iter().all(|span| span.rows() <= super::MAX_DRAFTS) {
            self.costs.record(spans.len(), started.elapsed().as_secs_f64());
        }
        *self.count += 1;
        Ok(guesses)
    }
}
