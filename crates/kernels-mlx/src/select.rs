//! Picking tokens on the device, by the rule that [`Selection`] states.

use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::ops::{maximum, select, sort_axis};
use mlx_rs::{Array, Dtype};
use russet_kernels::{NO_TOKEN, Selection};

use crate::ops::{Result, cast, dim};

/// What is picked from rows of logits.
pub(crate) struct Selected {
    pub tokens: Array,
    /// Each row's greatest logit, in f32; NaN if any is.
    pub greatest: Array,
}

impl Selected {
    /// The tokens, once evaluated, with [`NO_TOKEN`] for a row from which none can be picked.
    pub fn read(&self) -> Vec<u32> {
        let rows = self.tokens.as_slice::<u32>().iter().zip(self.greatest.as_slice::<f32>());
        rows.map(|(&token, greatest)| if greatest.is_finite() { token } else { NO_TOKEN }).collect()
    }
}

pub(crate) fn select_tokens(logits: &Array, selections: &[Selection]) -> Result<Selected> {
    let greatest = cast(logits.max_axis(1, true)?, Dtype::Float32)?;
    Ok(Selected { tokens: tokens(logits, &greatest, selections)?, greatest })
}

/// One token for each row. The graph holds only the stages that some row needs.
fn tokens(logits: &Array, greatest: &Array, selections: &[Selection]) -> Result<Array> {
    let hot = || selections.iter().filter(|selection| selection.temperature > 0.0);
    if hot().next().is_none() {
        return argmax_axis(logits, 1, false);
    }
    // A greedy row is the limit: its best tokens weigh one and all others nothing, and it takes the first.
    let sharpness = column(selections, |row| row.temperature.recip().min(f32::MAX));
    let uniform = column(selections, |row| if row.temperature > 0.0 { row.uniform } else { 0.0 });
    // Filters compare exponents: at a great temperature, different logits round to the same weight.
    let exponents = logits.subtract(greatest)?.multiply(sharpness)?;
    let min_p = || column(selections, |row| row.min_p.ln());
    let weights = if hot().any(|row| row.top_k.is_some() || row.top_p < 1.0) {
        weights_from(&exponents, &maximum(rank_threshold(&exponents, selections)?, min_p())?)?
    } else if hot().any(|row| row.min_p > 0.0) {
        weights_from(&exponents, &min_p())?
    } else {
        exponents.exp()?
    };

    // A parallel scan rounds unevenly, so the sum can seem to rise at a token that was filtered out.
    let zero = Array::from_f32(0.0);
    let running = select(weights.gt(&zero)?, weights.cumsum(1, false, true)?, zero)?;
    argmax_axis(running.gt(running.max_axis(1, true)?.multiply(uniform)?)?, 1, false)
}

/// The least exponent of each row that `top_k` and `top_p` keep.
fn rank_threshold(exponents: &Array, selections: &[Selection]) -> Result<Array> {
    let vocabulary = exponents.dim(1);
    let ascending = sort_axis(exponents, 1)?;
    let places = selections.iter().map(|row| row.top_k.map_or(0, |k| vocabulary - dim(k)));
    let kth = ascending.take_along_axis(Array::from_iter(places, &[dim(selections.len()), 1]), 1)?;
    if selections.iter().all(|row| row.top_p == 1.0) {
        return Ok(kth);
    }
    let running = weights_from(&ascending, &kth)?.cumsum(1, true, true)?;
    // Rounding could reach a share of one early; two is never reached.
    let share = column(selections, |row| if row.top_p < 1.0 { row.top_p } else { 2.0 });
    let reached = running.ge(running.max_axis(1, true)?.multiply(share)?)?;
    select(reached, ascending, kth)?.max_axis(1, true)
}

/// The weight of each exponent from `least` up, and zero for the others.
fn weights_from(exponents: &Array, least: &Array) -> Result<Array> {
    select(exponents.ge(least)?, exponents.exp()?, Array::from_f32(0.0))
}

fn column(selections: &[Selection], value: impl Fn(&Selection) -> f32) -> Array {
    Array::from_iter(selections.iter().map(value), &[dim(selections.len()), 1])
}
