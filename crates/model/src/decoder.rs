//! Embeddings, layers, a norm and an output matrix. Fields are named as in the checkpoint.

use russet_checkpoint::{Checkpoint, Loader};
use russet_kernels::{Backend, Result};

use crate::Loaded;
use crate::builder::Builder;
use crate::layer::Layer;

pub struct Decoder<B: Backend> {
    /// `None` when `lm_head` is also the embedding table.
    embed_tokens: Option<B::Matrix>,
    /// All but the last.
    layers: Vec<Layer<B>>,
    last_layer: Layer<B>,
    norm: B::Norm,
    lm_head: B::Matrix,
    deep_image_levels: usize,
}

impl<B: Backend> Decoder<B> {
    pub fn load(checkpoint: &Checkpoint, backend: &mut B) -> Loaded<Self> {
        let (config, weights) = (checkpoint.config(), checkpoint.loader());
        let (prefix, output) = (checkpoint.decoder_prefix(), checkpoint.output_name());
        let (model, embeddings) = (weights.at(prefix), format!("{prefix}.embed_tokens"));
        let builder = &mut Builder::new(backend, config, checkpoint.norm_offset());

        let embed_tokens = (!config.tied_embeddings).then(|| table(builder, &weights, &embeddings)).transpose()?;
        let mut layers = (config.layers.iter().enumerate())
            .map(|(index, layer)| Layer::load(builder, &model.at("layers").at(index), layer, false))
            .collect::<Loaded<Vec<_>>>()?;
        let last_layer = layers.pop().expect("a config has at least one layer");
        let norm = builder.norm(&model, "norm")?;

        // A tied matrix is saved under either of its names, or under both.
        let lm_head = if config.tied_embeddings && (weights.has(&embeddings) || !weights.has(output)) {
            weights.skip(output);
            table(builder, &weights, &embeddings)?
        } else {
            table(builder, &weights, output)?
        };
        weights.finish()?;
        Ok(Self { embed_tokens, layers, last_layer, norm, lm_head, deep_image_levels: config.deep_image_levels })
    }

    pub fn embed(&self, backend: &mut B, step: &B::Step) -> Result<B::Tensor> {
        backend.embed(step, self.embed_tokens.as_ref().unwrap_or(&self.lm_head))
    }

    /// Extends every state of `step`, and gives every row after the final norm.
    pub fn all_rows(&self, backend: &mut B, step: &B::Step) -> Result<B::Tensor> {
        let (x, mixed) = self.extend(backend, step)?;
        self.finish(backend, x, &mixed)
    }

    /// The same for only the output rows, if the step `has_outputs`.
    pub fn output_rows(&self, backend: &mut B, step: &B::Step, has_outputs: bool) -> Result<Option<B::Tensor>> {
        let (x, mixed) = self.extend(backend, step)?;
        if !has_outputs {
            return Ok(None);
        }
        let (x, mixed) = (backend.output_rows(step, x)?, backend.output_rows(step, mixed)?);
        self.finish(backend, x, &mixed).map(Some)
    }

    pub fn logits(&self, backend: &mut B, hidden: &B::Tensor) -> Result<B::Tensor> {
        backend.linear(hidden, &self.lm_head)
    }

    /// Runs as far as the last layer's mixer, after which rows no longer matter to each other. Gives that layer's input
    /// and what it mixed.
    fn extend(&self, backend: &mut B, step: &B::Step) -> Result<(B::Tensor, B::Tensor)> {
        let mut x = self.embed(backend, step)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let mixed = layer.mix(backend, step, &x)?;
            x = layer.update(backend, x, &mixed)?;
            if index < self.deep_image_levels {
                x = backend.add_images(step, x, index + 1)?;
            }
        }
        let mixed = self.last_layer.mix(backend, step, &x)?;
        Ok((x, mixed))
    }

    fn finish(&self, backend: &mut B, x: B::Tensor, mixed: &B::Tensor) -> Result<B::Tensor> {
        let x = self.last_layer.update(backend, x, mixed)?;
        backend.norm(&x, &self.norm)
    }
}

/// The matrix `name`, with a row for each token.
fn table<B: Backend>(builder: &mut Builder<'_, B>, weights: &Loader<'_>, name: &str) -> Loaded<B::Matrix> {
    let table = weights.matrix(name, builder.config.vocab_size, builder.config.hidden_size)?;
    Ok(builder.backend.load_matrix(&[table])?)
}
