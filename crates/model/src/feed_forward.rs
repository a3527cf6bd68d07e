//! Gated blocks, alone or as experts, in each layout that they are published in.

use russet_checkpoint::{self as checkpoint, ExpertKind, Experts, Loader, Weight};
use russet_kernels::{Backend, ExpertsSpec, Gating, MlpSpec, Result};

use crate::Loaded;
use crate::builder::Builder;

pub enum FeedForward<B: Backend> {
    Mlp(B::GatedMlp),
    Experts(B::Experts),
}

impl<B: Backend> FeedForward<B> {
    pub fn load(builder: &mut Builder<'_, B>, weights: &Loader<'_>, shape: checkpoint::FeedForward) -> Loaded<Self> {
        let outer = builder.config.hidden_size;
        Ok(match shape {
            checkpoint::FeedForward::Mlp { width, bias } => {
                Self::Mlp(builder.backend.load_gated_mlp(&swiglu(weights, outer, width, bias)?)?)
            }
            checkpoint::FeedForward::Experts(shape) => {
                Self::Experts(builder.backend.load_experts(&experts(weights, outer, shape)?)?)
            }
        })
    }

    pub fn apply(&self, backend: &mut B, x: &B::Tensor) -> Result<B::Tensor> {
        match self {
            Self::Mlp(mlp) => backend.gated_mlp(x, mlp),
            Self::Experts(experts) => backend.experts(x, experts),
        }
    }
}

fn swiglu(weights: &Loader<'_>, outer: usize, inner: usize, bias: bool) -> Loaded<MlpSpec> {
    Ok(MlpSpec {
        gate: weights.linear("gate_proj", inner, outer, bias)?,
        up: weights.linear("up_proj", inner, outer, bias)?,
        down: weights.linear("down_proj", outer, inner, bias)?,
        gating: Gating::Silu,
    })
}

fn experts(weights: &Loader<'_>, outer: usize, shape: Experts) -> Loaded<ExpertsSpec> {
    let Experts { count, top_k, kind, .. } = shape;
    // Routers are small, and rounding one changes which experts run.
    let exact = weights.as_stored();
    Ok(match kind {
        ExpertKind::Qwen { renormalise, shared_width } => {
            let shared = |inner| -> Loaded<_> {
                let expert = swiglu(&weights.at("shared_expert"), outer, inner, false)?;
                Ok((expert, exact.matrix("shared_expert_gate", 1, outer)?))
            };
            ExpertsSpec {
                router: exact.matrix("gate", count, outer)?,
                experts: qwen_experts(weights, outer, shape)?,
                top_k,
                renormalise,
                shared: shared_width.map(shared).transpose()?,
            }
        }
        ExpertKind::GptOss { alpha, limit } => ExpertsSpec {
            router: exact.linear("router", count, outer, true)?,
            experts: gpt_oss_experts(&weights.at("experts"), outer, shape, Gating::Clamped { alpha, limit })?,
            top_k,
            renormalise: true,
            shared: None,
        },
    })
}

/// They are stacked by MLX, fused by transformers 5, and stored one by one by transformers 4.
fn qwen_experts(weights: &Loader<'_>, outer: usize, shape: Experts) -> Loaded<Vec<MlpSpec>> {
    let (Experts { count, width: inner, .. }, experts) = (shape, weights.at("experts"));
    if weights.has("switch_mlp.gate_proj") {
        return Ok(unstack(mlx_stacks(&weights.at("switch_mlp"), outer, shape, false)?, count, Gating::Silu));
    }
    if experts.shape("gate_up_proj").is_none() {
        return (0..count).map(|index| swiglu(&experts.at(index), outer, inner, false)).collect();
    }
    let fused = experts.bare_stack("gate_up_proj", [count, 2 * inner, outer])?;
    let down = experts.bare_stack("down_proj", [count, outer, inner])?;
    let expert = |(fused, down): (Weight, _)| MlpSpec {
        gate: fused.slice(0..inner),
        up: fused.slice(inner..2 * inner),
        down,
        gating: Gating::Silu,
    };
    Ok(fused.split(count).zip(down.split(count)).map(expert).collect())
}

/// They are stacked by MLX, and OpenAI alternates the rows of their first two projections.
fn gpt_oss_experts(weights: &Loader<'_>, outer: usize, shape: Experts, gating: Gating) -> Loaded<Vec<MlpSpec>> {
    let Experts { count, width: inner, .. } = shape;
    let stacks = if weights.has("gate_proj") {
        mlx_stacks(weights, outer, shape, true)?
    } else {
        let [gate, up] = weights.openai_stack("gate_up_proj", [count, 2 * inner, outer])?.deinterleave(1);
        [gate, up, weights.openai_stack("down_proj", [count, outer, inner])?]
    };
    Ok(unstack(stacks, count, gating))
}

fn mlx_stacks(weights: &Loader<'_>, outer: usize, shape: Experts, bias: bool) -> Loaded<[Weight; 3]> {
    let Experts { count, width: inner, .. } = shape;
    Ok([
        weights.stack("gate_proj", [count, inner, outer], bias)?,
        weights.stack("up_proj", [count, inner, outer], bias)?,
        weights.stack("down_proj", [count, outer, inner], bias)?,
    ])
}

fn unstack([gate, up, down]: [Weight; 3], count: usize, gating: Gating) -> Vec<MlpSpec> {
    let parts = gate.split(count).zip(up.split(count)).zip(down.split(count));
    parts.map(|((gate, up), down)| MlpSpec { gate, up, down, gating }).collect()
}
