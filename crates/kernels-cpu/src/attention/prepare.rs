//! The first pass: normalise, rotate and quantize, and store keys and values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use russet_kernels::NormSpec;

use super::context::Context;
use super::page::{MAX_DIM, quantize_direction};
use crate::fetch::fetch;
use crate::pages::Aligned;
use crate::rows::normalise_row;
use crate::simd::{Kernel, Simd};
use crate::store::BLOCK;

const ROWS_AHEAD: usize = 3;

/// One key head, its value and its queries, for some rows.
pub(super) struct Prepare<'a> {
    pub context: &'a Context<'a>,
    pub kv_head: usize,
    pub rows: Range<usize>,
}

#[inline(always)]
fn position_head<S: Simd>(head: &[f32], norm: Option<&NormSpec>, rotation: &[f32], to: &mut [f32]) {
    match norm {
        Some(norm) => normalise_row::<S>(head, norm, to),
        None => to[..head.len()].copy_from_slice(head),
    }
    let half = rotation.len() / 2;
    let ((low, high), (cosines, sines)) = (to[..2 * half].split_at_mut(half), rotation.split_at(half));
    for (((low, high), cosine), sine) in low.iter_mut().zip(high).zip(cosines).zip(sines) {
        (*low, *high) = (*low * cosine - *high * sine, *high * cosine + *low * sine);
    }
}

/// Rows lie too far apart for the hardware to fetch the next one.
#[inline(always)]
fn fetch_heads(context: &Context<'_>, kv_head: usize, row: usize) {
    let key = context.spec.heads + kv_head;
    for head in [key, key + context.spec.kv_heads].into_iter().chain(context.layout.query_heads(kv_head)) {
        let values = context.input_head(row, head).as_ptr_range();
        fetch(values.start.addr()..values.end.addr());
    }
}

impl Kernel for Prepare<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { context, kv_head, rows } = self;
        let (spec, layout) = (context.spec, context.layout);
        let [query_norm, key_norm] = spec.qk_norms.as_ref().map_or([None; 2], |norms| norms.each_ref().map(Some));
        let turned = context.rotations.len() / context.plan.tokens.len();
        let (mut padded, mut codes) = (Aligned([0.0; MAX_DIM]), Aligned([0; MAX_DIM]));
        let (padded, codes) = (&mut padded.0[..layout.dim], &mut codes.0);
        rows.clone().take(ROWS_AHEAD).for_each(|row| fetch_heads(context, kv_head, row));
        for row in rows.clone() {
            if row + ROWS_AHEAD < rows.end {
                fetch_heads(context, kv_head, row + ROWS_AHEAD);
            }
            let (rotation, token) = (&context.rotations[row * turned..][..turned], &context.plan.tokens[row]);
            let (page, position) = (layout.page(token.block, kv_head), token.position % BLOCK);
            position_head::<S>(context.input_head(row, spec.heads + kv_head), key_norm, rotation, padded);
            unsafe { page.write_key::<S>(position, padded, codes) };
            padded[..spec.head_dim].copy_from_slice(context.input_head(row, spec.heads + spec.kv_heads + kv_head));
            unsafe { page.write_value::<S>(position, padded, codes) };
            for head in layout.query_heads(kv_head) {
                let (query, scale) = context.queries.at(head, row);
                position_head::<S>(context.input_head(row, head), query_norm, rotation, padded);
                unsafe { *scale = quantize_direction::<S>(padded, query) * (spec.scale * LOG2_E) };
            }
        }
    }
}
