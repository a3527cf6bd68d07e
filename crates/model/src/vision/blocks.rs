//! The parts that encoders share.

use russet_checkpoint::{Loader, Vision};
use russet_kernels::{Encoder, Gelu, NormSpec, Result};

use super::embedding::Embedding;
use crate::Loaded;

/// The weights of a whole encoder.
pub struct Network<B: Encoder> {
    pub embedding: Embedding<B>,
    pub layers: Vec<Layer<B>>,
    /// For each level of the result, the layer whose output it is made from, and how.
    pub levels: Vec<(usize, Merger<B>)>,
}

/// The first of `prefixes` that has the layer `probe`. If none has, the first, for an error to name.
pub fn locate<'a>(weights: &Loader<'a>, prefixes: &[&str], probe: &str) -> Loader<'a> {
    weights.at(prefixes.iter().find(|prefix| weights.at(prefix).has(probe)).unwrap_or(&prefixes[0]))
}

/// The matrix `name`, with its bias.
pub fn linear<B: Encoder>(
    weights: &Loader<'_>,
    name: &str,
    rows: usize,
    columns: usize,
    backend: &mut B,
) -> Loaded<B::Matrix> {
    Ok(backend.load_matrix(&[weights.linear(name, rows, columns, true)?])?)
}

/// The layer norm `name`, over rows of `width`.
pub fn layer_norm<B: Encoder>(
    vision: &Vision,
    weights: &Loader<'_>,
    name: &str,
    width: usize,
    backend: &mut B,
) -> Loaded<B::LayerNorm> {
    let norm = NormSpec { weight: weights.vector(name, width)?, epsilon: vision.norm_epsilon };
    Ok(backend.load_layer_norm(&norm, &weights.at(name).values("bias", &[width])?)?)
}

/// What a family calls the parts of a [`Layer`].
pub struct LayerNames {
    pub attention_norm: &'static str,
    /// Three matrices, or one that holds them all.
    pub qkv: &'static [&'static str],
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
}

/// A transformer layer that normalises before attention and before its MLP, and has biases throughout.
pub struct Layer<B: Encoder> {
    attention_norm: B::LayerNorm,
    qkv: B::Matrix,
    attention_output: B::Matrix,
    mlp_norm: B::LayerNorm,
    mlp_up: B::Matrix,
    gelu: Gelu,
    mlp_down: B::Matrix,
}

impl<B: Encoder> Layer<B> {
    pub fn load(vision: &Vision, names: &LayerNames, weights: &Loader<'_>, backend: &mut B) -> Loaded<Self> {
        let (outer, inner) = (vision.hidden_size, vision.intermediate_size);
        let qkv = names.qkv.iter().map(|name| weights.linear(name, 3 * outer / names.qkv.len(), outer, true));
        let qkv: Vec<_> = qkv.collect::<russet_checkpoint::Result<_>>()?;
        Ok(Self {
            attention_norm: layer_norm(vision, weights, names.attention_norm, outer, backend)?,
            qkv: backend.load_matrix(&qkv)?,
            attention_output: linear(weights, names.attention_output, outer, outer, backend)?,
            mlp_norm: layer_norm(vision, weights, names.mlp_norm, outer, backend)?,
            mlp_up: linear(weights, names.mlp_up, inner, outer, backend)?,
            gelu: if vision.exact_gelu { Gelu::Exact } else { Gelu::Tanh },
            mlp_down: linear(weights, names.mlp_down, outer, inner, backend)?,
        })
    }

    /// The part before attention.
    pub fn qkv(&self, backend: &mut B, x: &B::Tensor) -> Result<B::Tensor> {
        let normed = backend.layer_norm(x, &self.attention_norm)?;
        backend.linear(&normed, &self.qkv)
    }

    /// The part after it, given each row's `heads`.
    pub fn update(&self, backend: &mut B, x: B::Tensor, heads: &B::Tensor) -> Result<B::Tensor> {
        let attended = backend.linear(heads, &self.attention_output)?;
        let x = backend.add(x, &attended)?;
        let normed = backend.layer_norm(&x, &self.mlp_norm)?;
        let inner = backend.linear(&normed, &self.mlp_up)?;
        let inner = backend.gelu(inner, self.gelu)?;
        let mixed = backend.linear(&inner, &self.mlp_down)?;
        backend.add(x, &mixed)
    }
}

/// Turns the patches of each token into one row of the text model's width.
pub struct Merger<B: Encoder> {
    pub norm: B::LayerNorm,
    /// Whether the norm is over a token's patches together, rather than over each.
    pub norms_merged: bool,
    /// A square matrix, followed by the exact GELU.
    pub hidden: Option<B::Matrix>,
    pub output: B::Matrix,
}

impl<B: Encoder> Merger<B> {
    /// The width of a token's patches, side by side.
    pub fn width(vision: &Vision) -> usize {
        vision.hidden_size * vision.merge.pow(2)
    }

    /// Gives `x` back, with its tokens' rows on the host.
    pub fn apply(&self, vision: &Vision, backend: &mut B, x: B::Tensor) -> Result<(B::Tensor, Vec<f32>)> {
        let x = if self.norms_merged { backend.reshape(x, Self::width(vision))? } else { x };
        let normed = backend.layer_norm(&x, &self.norm)?;
        let mut merged = backend.reshape(normed, Self::width(vision))?;
        if let Some(hidden) = &self.hidden {
            let inner = backend.linear(&merged, hidden)?;
            merged = backend.gelu(inner, Gelu::Exact)?;
        }
        let rows = backend.linear(&merged, &self.output)?;
        Ok((backend.reshape(x, vision.hidden_size)?, backend.download(&rows)?))
    }
}
