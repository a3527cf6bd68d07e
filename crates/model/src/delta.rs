//! The gated delta rule with its projections.

use russet_checkpoint::{Delta, Loader};
use russet_kernels::{Backend, DeltaSpec, NormSpec};

use crate::Loaded;
use crate::builder::Builder;
use crate::layer::{Mixer, Operation};

pub fn load<B: Backend>(builder: &mut Builder<'_, B>, weights: &Loader<'_>, shape: Delta) -> Loaded<Mixer<B>> {
    let Delta { key_heads, value_heads, key_dim, value_dim, taps } = shape;
    let values = value_heads * value_dim;
    let channels = 2 * key_heads * key_dim + values;
    let project = |name, rows| weights.matrix(name, rows, builder.config.hidden_size);
    let parts = [
        project("in_proj_qkv", channels)?,
        project("in_proj_z", values)?,
        project("in_proj_b", value_heads)?,
        project("in_proj_a", value_heads)?,
    ];
    // PyTorch and MLX put the dimension of size one in different places. The values are in the same order.
    let stored = match weights.shape("conv1d.weight") {
        Some([.., 1]) => [channels, taps, 1],
        _ => [channels, 1, taps],
    };
    let spec = DeltaSpec {
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        convolution: weights.values("conv1d.weight", &stored)?,
        decay_rates: weights.values("A_log", &[value_heads])?.into_iter().map(f32::exp).collect(),
        decay_offsets: weights.values("dt_bias", &[value_heads])?,
        // Unlike the model's other norms, this one is never centred.
        norm: NormSpec { weight: weights.vector("norm", value_dim)?, epsilon: builder.config.norm_epsilon },
    };
    Ok(Mixer {
        input: builder.backend.load_matrix(&parts)?,
        operation: Operation::Delta(builder.backend.load_delta(&spec)?),
        output: builder.projection(weights, "out_proj", values, false)?,
    })
}
