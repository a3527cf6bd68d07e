//! Qwen3.5's MTP head. Fields are named as in the checkpoint.
//!
//! At each position it joins the token's embedding to the hidden row of the position before, and runs one layer. The
//! result predicts the next token, and stands in for this position's hidden row when drafting further.

use russet_checkpoint::{Config, Head};
use russet_kernels::{Backend, Result};

use crate::Loaded;
use crate::builder::Builder;
use crate::layer::Layer;

pub struct MtpHead<B: Backend> {
    hidden: B::Carry,
    pre_fc_norm_embedding: B::Norm,
    pre_fc_norm_hidden: B::Norm,
    fc: B::Matrix,
    layer: Layer<B>,
    norm: B::Norm,
}

impl<B: Backend> MtpHead<B> {
    /// `head` fits `config`.
    pub fn load(config: &Config, head: &Head, backend: &mut B) -> Loaded<Self> {
        let layer = config.head_layer.expect("a head fits only a family that has one");
        let (builder, weights) = (&mut Builder::new(backend, config, head.norm_offset()?), head.loader());
        let head = Self {
            hidden: builder.backend.load_carry(config.hidden_size)?,
            pre_fc_norm_embedding: builder.norm(&weights, "pre_fc_norm_embedding")?,
            pre_fc_norm_hidden: builder.norm(&weights, "pre_fc_norm_hidden")?,
            fc: builder.projection(&weights, "fc", 2 * config.hidden_size, false)?,
            layer: Layer::load(builder, &weights.at("layers.0"), &layer, true)?,
            norm: builder.norm(&weights, "norm")?,
        };
        weights.finish()?;
        Ok(head)
    }

    /// Keeps up with an ordinary step, in which the decoder made `hidden`. Only the head's keys and values are needed.
    pub fn follow(&self, backend: &mut B, step: &B::Step, embedded: &B::Tensor, hidden: &B::Tensor) -> Result<()> {
        let x = self.input(backend, step, embedded, Some(hidden))?;
        self.layer.mix(backend, step, &x)?;
        backend.carry(step, hidden, &self.hidden)
    }

    /// The hidden rows of a tentative step.
    pub fn draft(&self, backend: &mut B, step: &B::Step, embedded: &B::Tensor) -> Result<B::Tensor> {
        let x = self.input(backend, step, embedded, None)?;
        let mixed = self.layer.mix(backend, step, &x)?;
        let x = self.layer.update(backend, x, &mixed)?;
        let hidden = backend.norm(&x, &self.norm)?;
        backend.carry(step, &hidden, &self.hidden)?;
        Ok(hidden)
    }

    fn input(
        &self,
        backend: &mut B,
        step: &B::Step,
        embedded: &B::Tensor,
        hidden: Option<&B::Tensor>,
    ) -> Result<B::Tensor> {
        let previous = backend.previous_rows(step, hidden, &self.hidden)?;
        let token = backend.norm(embedded, &self.pre_fc_norm_embedding)?;
        let previous = backend.norm(&previous, &self.pre_fc_norm_hidden)?;
        let joined = backend.join_columns(&token, &previous)?;
        backend.linear(&joined, &self.fc)
    }
}
