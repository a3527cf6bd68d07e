//! Norms, and other small weights.

use std::cell::OnceCell;

use mlx_rs::{Array, fast};
use russet_kernels::NormSpec;

use crate::ops::{Result, dim};

/// Small weights, used in the activations' type, which is not known until a matrix has been loaded.
pub(crate) struct Constant {
    values: Array,
    cast: OnceCell<Array>,
}

impl Constant {
    pub fn new(values: &[f32], shape: &[usize]) -> Self {
        let shape: Vec<_> = shape.iter().copied().map(dim).collect();
        Self { values: Array::from_slice(values, &shape), cast: OnceCell::new() }
    }

    pub fn vector(values: &[f32]) -> Self {
        Self::new(values, &[values.len()])
    }

    /// The values in the type of `x`, which is the same each time.
    pub fn like(&self, x: &Array) -> Result<&Array> {
        if let Some(cast) = self.cast.get() {
            return Ok(cast);
        }
        let cast = self.values.as_dtype(x.dtype())?;
        Ok(self.cast.get_or_init(|| cast))
    }
}

/// An RMS norm.
pub struct Norm {
    weight: Constant,
    epsilon: f32,
}

impl Norm {
    pub(crate) fn load(weight: &[f32], epsilon: f32) -> Self {
        Self { weight: Constant::vector(weight), epsilon }
    }

    pub(crate) fn apply(&self, x: &Array) -> Result<Array> {
        fast::rms_norm(x, Some(self.weight.like(x)?), self.epsilon)
    }
}

/// A norm that first subtracts the mean, and last adds a bias.
pub struct LayerNorm {
    norm: Norm,
    bias: Constant,
}

impl LayerNorm {
    pub(crate) fn load(spec: &NormSpec, bias: &[f32]) -> Self {
        Self { norm: Norm::load(&spec.weight, spec.epsilon), bias: Constant::vector(bias) }
    }

    pub(crate) fn apply(&self, x: &Array) -> Result<Array> {
        fast::layer_norm(x, self.norm.weight.like(x)?, self.bias.like(x)?, self.norm.epsilon)
    }
}
