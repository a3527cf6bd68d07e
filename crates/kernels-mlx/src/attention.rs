//! Storing keys and values, and attending.

use mlx_rs::Array;
use mlx_rs::fast::{ScaledDotProductAttentionMask as FusedMask, scaled_dot_product_attention};
use russet_kernels::AttentionSpec;

use crate::formulas::Formulas;
use crate::group::Group;
use crate::layout::{Layout, Place};
use crate::norms::Constant;
use crate::ops::{Result, after, join, narrow, scatter, shaped, size, slice};
use crate::rotary::Rotary;
use crate::sight::{FEW_QUERIES, Mask, Sight, View};
use crate::step::Step;

/// The kernel for [`FEW_QUERIES`] takes at most this many rows times query heads for each key head.
const QUERIES_A_KEY: usize = 32;

/// An attention layer.
pub struct Attention {
    place: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
    scale: f32,
    rotary: Rotary,
    sight: Sight,
    sinks: Option<Constant>,
    gated: bool,
}

impl Attention {
    pub(crate) fn new(spec: &AttentionSpec, layout: &mut Layout) -> Result<Self> {
        let (rotary, &AttentionSpec { heads, kv_heads, head_dim: width, gated, .. }) = (Rotary::new(spec)?, spec);
        layout.window = layout.window.max(spec.window.unwrap_or(0));
        let place = layout.add(Place::Keys { heads: kv_heads, width, windowed: spec.window.is_some() });
        let (scale, sinks) = (spec.scale * rotary.score_gain, spec.sinks.as_deref().map(Constant::vector));
        Ok(Self { place, heads, kv_heads, width, scale, rotary, sight: Sight::of(spec), sinks, gated })
    }

    pub(crate) fn apply(&self, projection: Array, step: &Step, formulas: &Formulas) -> Result<Array> {
        let rotated = self.rotary.apply(projection, step, formulas)?;
        let result = join(step.groups.iter().map(|group| self.attend(&rotated, group)).collect::<Result<_>>()?, 0)?;
        if self.sight == Sight::Drafting {
            step.wrote_aside(self.place);
        } else {
            step.wrote(self.place..self.place + 1);
        }
        if !self.gated {
            return Ok(result);
        }
        let gates = narrow(&rotated, 1, self.heads + 2 * self.kv_heads..size(&rotated, 1))?;
        formulas.gate.of([&result, &gates.reshape(result.shape())?])
    }

    fn attend(&self, rotated: &Array, group: &Group) -> Result<Array> {
        let (&Self { heads, kv_heads, width, .. }, slots) = (self, group.buffer.slots);
        let view = group.views.get((self.sight, heads), || View::new(group, self.sight, heads))?;
        let take = |rows, heads| slice(rotated, [rows, heads, 0..1, 0..width]);
        let fresh = take(group.rows.end - view.stored..group.rows.end, heads..heads + 2 * kv_heads)?;

        let stored = &mut group.buffer.arrays.borrow_mut()[self.place];
        assert!(view.extent <= size(stored, 2));
        #[allow(unsafe_code)]
        // SAFETY: the targets are in this buffer's slots, and their rows were checked just now.
        let updated =
            unsafe { scatter(stored, &view.targets, &shaped(fresh, [view.stored, 2, 1, kv_heads, 1, width])?) };
        let before = std::mem::replace(stored, updated?);

        let half = |half: usize| {
            let region = [half * slots..(half + 1) * slots, 0..kv_heads, 0..view.seen, 0..width];
            if !view.overruns {
                return slice(stored, region);
            }
            let own = take(group.rows.clone(), heads + half * kv_heads..heads + (half + 1) * kv_heads)?;
            join(vec![slice(&before, region)?, own.swap_axes(0, 2)?], 2)
        };
        let queries = group.grid.spread(take(group.rows.clone(), 0..heads)?, heads)?;
        let sinks = self.sinks.as_ref().map(|sinks| sinks.like(rotated)).transpose()?;
        let result = self.fused(&queries, [&half(0)?, &half(1)?], &view.mask, sinks)?;
        let result = group.grid.collect(result)?;
        if view.overruns { after(&result, std::slice::from_ref(stored)) } else { Ok(result) }
    }

    /// Attends with `[slots, heads, depth, width]` queries. A few drafts with many heads go in pieces that Metal's fused
    /// kernel takes; otherwise MLX would fall back on separate products, and hold every score.
    fn fused(&self, queries: &Array, stored: [&Array; 2], mask: &Mask, sinks: Option<&Array>) -> Result<Array> {
        let (depth, seen) = (size(queries, 2), size(stored[0], 2));
        let most = if depth > FEW_QUERIES { depth } else { (QUERIES_A_KEY * self.kv_heads / self.heads).max(1) };
        let piece = |first: usize| {
            let cells = first..depth.min(first + most);
            let own;
            let (mask, seen) = match mask {
                Mask::Causal => ((cells.len() > 1).then_some(FusedMask::Causal), seen - (depth - cells.end)),
                Mask::Array(whole) => {
                    own = narrow(whole, 2, cells.clone())?;
                    (Some(FusedMask::Array(&own)), seen)
                }
            };
            let [keys, values] = stored.map(|half| narrow(half, 2, 0..seen));
            scaled_dot_product_attention(narrow(queries, 2, cells)?, keys?, values?, self.scale, mask, sinks)
        };
        join((0..depth).step_by(most).map(piece).collect::<Result<_>>()?, 2)
    }
}
