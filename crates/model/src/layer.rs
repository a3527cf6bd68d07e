//! A decoder layer, with a seam for its mixer and one for its feed-forward block.

use russet_checkpoint::{self as checkpoint, Loader};
use russet_kernels::{Backend, Result};

use crate::builder::Builder;
use crate::feed_forward::FeedForward;
use crate::{Loaded, attention, delta};

pub struct Layer<B: Backend> {
    input_layernorm: B::Norm,
    mixer: Mixer<B>,
    post_attention_layernorm: B::Norm,
    mlp: FeedForward<B>,
}

/// An operation across positions, between two projections.
pub struct Mixer<B: Backend> {
    pub input: B::Matrix,
    pub operation: Operation<B>,
    pub output: B::Matrix,
}

pub enum Operation<B: Backend> {
    Attention(B::Attention),
    Delta(B::Delta),
}

impl<B: Backend> Layer<B> {
    /// A `drafting` layer is an MTP head's.
    pub fn load(
        builder: &mut Builder<'_, B>,
        weights: &Loader<'_>,
        layer: &checkpoint::Layer,
        drafting: bool,
    ) -> Loaded<Self> {
        Ok(Self {
            input_layernorm: builder.norm(weights, "input_layernorm")?,
            mixer: match layer.mixer {
                checkpoint::Mixer::Attention(shape) => {
                    attention::load(builder, &weights.at("self_attn"), shape, drafting)?
                }
                checkpoint::Mixer::Delta(shape) => delta::load(builder, &weights.at("linear_attn"), shape)?,
            },
            post_attention_layernorm: builder.norm(weights, "post_attention_layernorm")?,
            mlp: FeedForward::load(builder, &weights.at("mlp"), layer.feed_forward)?,
        })
    }

    /// The half of the layer in which rows see each other, and states are extended.
    pub fn mix(&self, backend: &mut B, step: &B::Step, x: &B::Tensor) -> Result<B::Tensor> {
        let normed = backend.norm(x, &self.input_layernorm)?;
        let input = backend.linear(&normed, &self.mixer.input)?;
        match &self.mixer.operation {
            Operation::Attention(layer) => backend.attention(step, input, layer),
            Operation::Delta(layer) => backend.delta(step, input, layer),
        }
    }

    /// The half in which each row is on its own.
    pub fn update(&self, backend: &mut B, x: B::Tensor, mixed: &B::Tensor) -> Result<B::Tensor> {
        let projected = backend.linear(mixed, &self.mixer.output)?;
        let x = backend.add(x, &projected)?;
        let normed = backend.norm(&x, &self.post_attention_layernorm)?;
        let fed = self.mlp.apply(backend, &normed)?;
        backend.add(x, &fed)
    }
}
