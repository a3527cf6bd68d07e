//! The innermost loops: a tile of queries against one page.

#![allow(clippy::needless_range_loop, reason = "fixed-size arrays indexed together stay in registers")]

use std::ops::Range;

use super::page::{DIM_STEP, MAX_DIM, Page, WEIGHT_BITS};
use super::partial::{HIDDEN, Partial};
use crate::simd::{Simd, prefetch};
use crate::store::BLOCK;

/// The most queries in a tile.
pub(super) const TILE: usize = 6;

pub(super) const fn tile_size<S: Simd>() -> usize {
    if S::REGISTERS < 16 { 2 } else { TILE }
}

/// Ceilings on scores. Read from `BLOCK - n` on, they hide the first `n`; from `2 * BLOCK - n` on, all but those.
static CEILINGS: [[f32; BLOCK]; 3] = [[HIDDEN; BLOCK], [f32::INFINITY; BLOCK], [HIDDEN; BLOCK]];

/// One head of one token.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub query: *const u8,
    /// Turns a dot product into a score in bits, but for the key's scale.
    pub scale: f32,
    /// It sees the positions `from..to`.
    pub from: usize,
    pub to: usize,
}

#[repr(C, align(64))]
pub(super) struct Scratch {
    scores: [[f32; BLOCK]; TILE],
    weights: [[i16; BLOCK]; TILE],
    /// The page's partial results.
    partials: [[f32; Partial::floats(MAX_DIM)]; TILE],
}

impl Scratch {
    /// Initialises the scores that a short page leaves unwritten, which are read and then hidden.
    #[inline(always)]
    pub unsafe fn prepare(scratch: *mut Self) {
        unsafe { (&raw mut (*scratch).scores).write_bytes(0, 1) }
    }
}

/// Multiplies rows of 16-bit pairs by a `[steps][width][2]` matrix.
struct Product<const T: usize> {
    rows: [*const u8; T],
    matrix: *const u8,
    steps: usize,
    width: usize,
    /// Added to each address of the matrix, to prefetch the page that comes next.
    ahead: usize,
    to: *mut f32,
    stride: usize,
}

impl<const T: usize> Product<T> {
    /// Writes the first `columns` columns, a multiple of [`DIM_STEP`].
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, columns: usize) {
        let mut column = 0;
        if const { S::LANES == 16 } {
            while column + 4 * S::LANES <= columns {
                unsafe { self.vectors::<S, 4>(column) };
                column += 4 * S::LANES;
            }
        }
        while column + 2 * S::LANES <= columns {
            unsafe { self.vectors::<S, 2>(column) };
            column += 2 * S::LANES;
        }
        if const { S::LANES == DIM_STEP } && column < columns {
            unsafe { self.vectors::<S, 1>(column) };
        }
    }

    #[inline(always)]
    unsafe fn vectors<S: Simd, const V: usize>(&self, column: usize) {
        unsafe {
            let mut sums = [[S::zero_pair_sums(); V]; T];
            let mut line = self.matrix.add(4 * column);
            for step in 0..self.steps {
                let mut pairs = [S::splat_int(0); V];
                for v in 0..V {
                    pairs[v] = S::load_int(line.add(4 * v * S::LANES));
                    if (v * S::LANES).is_multiple_of(16) {
                        prefetch(line.wrapping_add(self.ahead).wrapping_add(4 * v * S::LANES));
                    }
                }
                for t in 0..T {
                    let x = S::broadcast(self.rows[t].add(4 * step));
                    for v in 0..V {
                        sums[t][v] = S::dot_i16(sums[t][v], pairs[v], x);
                    }
                }
                line = line.wrapping_add(4 * self.width);
            }
            for t in 0..T {
                for v in 0..V {
                    let sum = S::to_float(S::finish_pair_sums(sums[t][v]));
                    S::store(self.to.add(t * self.stride + column + v * S::LANES), sum);
                }
            }
        }
    }
}

/// Computes the partial result of each of `heads` over the page of which they see at most `positions`, and returns the first
/// of them. The result of a head that sees none of the page is meaningless.
#[inline(always)]
pub(super) unsafe fn attend_page<S: Simd>(
    heads: &[Head],
    page: Page,
    next: Page,
    positions: Range<usize>,
    scratch: *mut Scratch,
) -> Partial {
    macro_rules! by_count {
        ($($count:literal)*) => {
            match heads.len() {
                $($count => unsafe { attend::<S, $count>(heads, page, next, positions, scratch) },)*
                _ => unreachable!(),
            }
        };
    }
    if const { tile_size::<S>() == TILE } { by_count!(1 2 3 4 5 6) } else { by_count!(1 2) }
}

#[inline(always)]
unsafe fn attend<S: Simd, const T: usize>(
    heads: &[Head],
    page: Page,
    next: Page,
    positions: Range<usize>,
    scratch: *mut Scratch,
) -> Partial {
    unsafe {
        let scores = (&raw mut (*scratch).scores).cast::<f32>();
        let weights = (&raw mut (*scratch).weights).cast::<i16>();
        let partials = Partial { start: (&raw mut (*scratch).partials).cast(), dim: page.dim };
        let ahead = next.start.addr().wrapping_sub(page.start.addr());
        let (mut queries, mut weight_rows) = ([heads[0].query; T], [heads[0].query; T]);
        for t in 0..T {
            (queries[t], weight_rows[t]) = (heads[t].query, weights.add(t * BLOCK).cast());
        }
        let (first, most) = (positions.start, positions.len());

        let (matrix, steps) = (page.keys().cast_const(), page.dim / 2);
        Product { rows: queries, matrix, steps, width: BLOCK, ahead, to: scores, stride: BLOCK }
            .run::<S>(most.next_multiple_of(DIM_STEP));
        // Between the next keys and values, as they lie: the hardware follows one ascending stream best.
        for position in (0..2 * BLOCK).step_by(16) {
            prefetch(next.key_scales().wrapping_add(position).cast());
        }

        // Each value's exponent joins its score, so that the integer weights carry the values' scales.
        let mut levels = [S::splat(0.0); T];
        for t in 0..T {
            let Head { from, to, .. } = heads[t];
            let ceilings = [(BLOCK, from), (2 * BLOCK, to)]
                .map(|(edge, at)| CEILINGS.as_ptr().cast::<f32>().add(edge - at.saturating_sub(first).min(BLOCK)));
            let mut peak = S::splat(HIDDEN);
            for position in (0..BLOCK).step_by(S::LANES) {
                let place = scores.add(t * BLOCK + position);
                let scale = S::mul(S::load(page.key_scales().add(position)), S::splat(heads[t].scale));
                let mut score = S::mul_add(S::load(place), scale, S::load(page.value_exponents().add(position)));
                if from > first || to < first + BLOCK {
                    score =
                        S::min(score, S::min(S::load(ceilings[0].add(position)), S::load(ceilings[1].add(position))));
                }
                peak = S::max(peak, score);
                S::store(place, score);
            }
            levels[t] = S::add(S::floor(S::splat(S::greatest(peak))), S::splat(1.0 - WEIGHT_BITS));
        }
        for t in 0..T {
            let mut total = S::splat(0.0);
            for position in (0..BLOCK).step_by(S::LANES) {
                let weight = S::exp2(S::sub(S::load(scores.add(t * BLOCK + position)), levels[t]));
                S::store_i16(weights.add(t * BLOCK + position), S::round(weight));
                let exponent = S::load(page.value_exponents().add(position));
                total = S::add(total, S::times_power_of_two(weight, S::sub(S::splat(0.0), exponent)));
            }
            S::store(partials.offset(t).weights(), total);
            S::store(partials.offset(t).level(), levels[t]);
        }

        let (matrix, stride) = (page.values().cast_const(), Partial::floats(page.dim));
        Product {
            rows: weight_rows,
            matrix,
            steps: most.div_ceil(2),
            width: page.dim,
            ahead,
            to: partials.start,
            stride,
        }
        .run::<S>(page.dim);
        partials
    }
}
