//! A second, smaller model that drafts.
//!
//! A state of the main model may have a shadow: this model's state for a prefix of the same tokens. A shadow is
//! computed only when its sequence is to get drafts, so a busy engine spends nothing on it, and may be dropped at any
//! time.

use std::collections::HashMap;

use russet_kernels::{Backend, Input, Result, Span, StateId};

use super::rounds::{Chain, Rounds};
use crate::runner::Runner;

#[derive(Clone, Copy)]
struct Shadow {
    state: StateId,
    length: usize,
    /// When its owner went to the prefix cache, if it has not drafted since.
    shelved: Option<u64>,
}

pub(crate) struct DraftModel<B: Backend> {
    runner: Runner<B>,
    context_length: usize,
    /// The most tokens to catch up on in one step.
    step_tokens: usize,
    /// By the main model's state.
    shadows: HashMap<StateId, Shadow>,
    shelvings: u64,
}

impl<B: Backend> DraftModel<B> {
    pub(crate) fn new(runner: Runner<B>, context_length: usize, step_tokens: usize) -> Self {
        Self { runner, context_length, step_tokens, shadows: HashMap::new(), shelvings: 0 }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.runner.backend.used_bytes()
    }

    pub(crate) fn shrink_while_idle(&mut self) -> bool {
        self.runner.backend.shrink_while_idle()
    }

    /// Extends `chains`, which name the main model's states, after the `sequences` that they belong to. A sequence
    /// whose shadow is far behind, or finds no memory, gets no drafts in this step.
    pub(super) fn draft(&mut self, chains: &mut [Chain], sequences: &[&[u32]], rounds: &mut Rounds<'_>) -> Result<()> {
        let ready = self.catch_up(chains, sequences, rounds)?;
        let anywhere = self.runner.backend.resumes_anywhere();
        let (mut indices, mut deeper) = (Vec::new(), Vec::new());
        for index in ready.into_iter().filter(|&index| chains[index].depth > 1) {
            let (chain, Shadow { state, length, .. }) = (&chains[index], self.shadows[&chains[index].state]);
            // Drafts that take several spans can be undone only where states resume anywhere.
            if let Some(state) = if anywhere { Some(state) } else { self.runner.backend.fork(state, length) } {
                indices.push(index);
                deeper.push(Chain { state, tokens: chain.tokens.clone(), coordinate: chain.start, ..*chain });
            }
        }
        let result = rounds.extend(&mut self.runner, &mut deeper, false);
        for (index, Chain { state, tokens, start, .. }) in indices.into_iter().zip(deeper) {
            chains[index].tokens = tokens;
            if !anywhere {
                self.runner.backend.release(state);
            } else if result.is_ok() {
                self.runner.backend.truncate(state, start + 1);
            }
        }
        result
    }

    /// Brings shadows up to date in one step, nearest first. Returns the chains that got their first draft from it.
    fn catch_up(&mut self, chains: &mut [Chain], sequences: &[&[u32]], rounds: &mut Rounds<'_>) -> Result<Vec<usize>> {
        let mut order = Vec::new();
        for (index, chain) in chains.iter().enumerate() {
            self.truncate(chain.state, chain.start);
            let fresh = || Shadow { state: self.runner.backend.create(), length: 0, shelved: None };
            let shadow = self.shadows.entry(chain.state).or_insert_with(fresh);
            shadow.shelved = None;
            order.push((chain.start + 1 - shadow.length, index));
        }
        order.sort_unstable();

        // Any token will do for one that this model lacks: an image's, or one of the main model's padding.
        let known = |&token: &u32| token.min(self.runner.vocab_size as u32 - 1);
        let (mut tokens_left, mut parts) = (self.step_tokens, Vec::new());
        for (gap, index) in order {
            let (shadow, rows) = (self.shadows[&chains[index].state], gap.min(tokens_left));
            if rows > 0 && sequences[index].len() + chains[index].depth <= self.context_length {
                let tokens: Vec<_> = sequences[index][shadow.length..][..rows].iter().map(known).collect();
                parts.push((index, shadow, tokens, rows == gap));
                tokens_left -= rows;
            }
        }
        parts.retain(|(index, shadow, ..)| self.reserve(shadow.state, chains[*index].start + chains[*index].depth));
        if parts.is_empty() {
            return Ok(Vec::new());
        }

        let spans = parts.iter().map(|(_, shadow, tokens, whole)| {
            Span::new(shadow.state, shadow.length, Input::Tokens(tokens), usize::from(*whole))
        });
        let guesses = rounds.run(&mut self.runner, &spans.collect::<Vec<_>>(), false)?;
        for (index, shadow, tokens, _) in &parts {
            self.shadows.insert(chains[*index].state, Shadow { length: shadow.length + tokens.len(), ..*shadow });
        }
        let ready: Vec<_> = parts.iter().filter(|(.., whole)| *whole).map(|(index, ..)| *index).collect();
        ready.iter().zip(guesses).for_each(|(&index, guess)| chains[index].tokens.push(guess));
        Ok(ready)
    }

    /// Reserves, dropping the shadows of cached states as needed, oldest first.
    fn reserve(&mut self, state: StateId, length: usize) -> bool {
        while !self.runner.backend.reserve(state, length) {
            let shelved = self.shadows.iter().filter_map(|(owner, shadow)| Some((shadow.shelved?, owner.0)));
            let Some((_, owner)) = shelved.min() else { return false };
            self.release(StateId(owner));
        }
        true
    }

    pub(crate) fn fork(&mut self, source: StateId, fork: StateId, position: usize) {
        if let Some(shadow) = self.shadows.get(&source)
            && let length @ 1.. = self.runner.backend.resumable(shadow.state, position)
            && let Some(state) = self.runner.backend.fork(shadow.state, length)
        {
            self.shadows.insert(fork, Shadow { state, length, shelved: None });
        }
    }

    pub(crate) fn truncate(&mut self, owner: StateId, position: usize) {
        if let Some(shadow) = self.shadows.get_mut(&owner).filter(|shadow| shadow.length > position) {
            shadow.length = self.runner.backend.resumable(shadow.state, position);
            self.runner.backend.truncate(shadow.state, shadow.length);
        }
    }

    pub(crate) fn shelve(&mut self, owner: StateId) {
        if let Some(shadow) = self.shadows.get_mut(&owner) {
            self.shelvings += 1;
            shadow.shelved.get_or_insert(self.shelvings);
            self.runner.backend.truncate(shadow.state, shadow.length);
            self.runner.backend.shelve(shadow.state);
        }
    }

    /// Drops the shadows that went with a failed step.
    pub(crate) fn release_lost(&mut self) {
        let lost: Vec<_> = self.shadows.extract_if(|_, shadow| self.runner.backend.is_lost(shadow.state)).collect();
        lost.into_iter().for_each(|(_, shadow)| self.runner.backend.release(shadow.state));
    }

    pub(crate) fn release(&mut self, owner: StateId) {
        if let Some(shadow) = self.shadows.remove(&owner) {
            self.runner.backend.release(shadow.state);
        }
    }
}
