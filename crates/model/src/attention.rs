//! Causal attention with its projections.

use russet_checkpoint::{Attention, Config, Loader};
use russet_kernels::{AttentionSpec, Backend};

use crate::Loaded;
use crate::builder::Builder;
use crate::layer::{Mixer, Operation};

pub fn load<B: Backend>(
    builder: &mut Builder<'_, B>,
    weights: &Loader<'_>,
    shape: Attention,
    drafting: bool,
) -> Loaded<Mixer<B>> {
    let Config { hidden_size, heads, kv_heads, head_dim, .. } = *builder.config;
    let project = |name, heads| weights.linear(name, heads * head_dim, hidden_size, shape.input_bias);
    let (keys, values) = (project("k_proj", kv_heads)?, project("v_proj", kv_heads)?);
    let parts = if shape.gated {
        let [queries, gates] = project("q_proj", 2 * heads)?.deinterleave(head_dim);
        vec![queries, keys, values, gates]
    } else {
        vec![project("q_proj", heads)?, keys, values]
    };
    let norm = |name| builder.norm_spec(weights, name, head_dim);
    let spec = AttentionSpec {
        qk_norms: if shape.qk_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None },
        window: shape.window,
        sinks: shape.sinks.then(|| weights.values("sinks", &[heads])).transpose()?,
        gated: shape.gated,
        drafting,
        ..AttentionSpec::plain(heads, kv_heads, head_dim, builder.rope.clone())
    };
    // Old checkpoints saved the frequencies, which the config determines.
    weights.skip("rotary_emb");
    Ok(Mixer {
        input: builder.backend.load_matrix(&parts)?,
        operation: Operation::Attention(builder.backend.load_attention(&spec)?),
        output: builder.projection(weights, "o_proj", heads * head_dim, shape.output_bias)?,
    })
}
