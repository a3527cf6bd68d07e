//! What every block needs in order to load.
//!
//! Blocks load their weights in the order that a step uses them, so that a backend which allocates as it loads reads
//! its memory from front to back. Each lets go of its tensors before the next starts.

use std::sync::Arc;

use russet_checkpoint::{Config, Loader};
use russet_kernels::{Backend, NormSpec, Rope};

use crate::{Loaded, rope};

pub struct Builder<'a, B: Backend> {
    pub backend: &'a mut B,
    pub config: &'a Config,
    pub rope: Arc<Rope>,
    /// Added to the weights of norms as they are stored.
    norm_offset: f32,
}

impl<'a, B: Backend> Builder<'a, B> {
    pub fn new(backend: &'a mut B, config: &'a Config, norm_offset: f32) -> Self {
        Self { backend, config, rope: Arc::new(rope::rotation(config.rope)), norm_offset }
    }

    /// The RMS norm `name`.
    pub fn norm_spec(&self, weights: &Loader<'_>, name: &str, width: usize) -> Loaded<NormSpec> {
        let weight = weights.vector(name, width)?.iter().map(|weight| weight + self.norm_offset).collect();
        Ok(NormSpec { weight, epsilon: self.config.norm_epsilon })
    }

    /// The RMS norm `name`, over the residual stream.
    pub fn norm(&mut self, weights: &Loader<'_>, name: &str) -> Loaded<B::Norm> {
        let spec = self.norm_spec(weights, name, self.config.hidden_size)?;
        Ok(self.backend.load_norm(&spec)?)
    }

    /// The projection `name`, from `columns` values to the residual stream.
    pub fn projection(&mut self, weights: &Loader<'_>, name: &str, columns: usize, bias: bool) -> Loaded<B::Matrix> {
        Ok(self.backend.load_matrix(&[weights.linear(name, self.config.hidden_size, columns, bias)?])?)
    }
}
