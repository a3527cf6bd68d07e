//! The thresholds of top-k and top-p, found by a vectorised quickselect over the few values that can matter.

use fearless_simd::{Level, dispatch, f32x16, mask32x16, prelude::*};

use crate::row::{BLOCK, LANES, Row, vectors};

/// Unordered values. The buffer has a vector's room beyond them, since every store is a whole vector.
#[derive(Debug, Default)]
pub(crate) struct Pile {
    buffer: Vec<f32>,
    len: usize,
}

impl Pile {
    /// Empties the pile and makes room for all of `row`.
    pub(crate) fn reset(&mut self, row: Row<'_>) {
        self.buffer.resize(row.maxima.len() * BLOCK + LANES, 0.0);
        self.len = 0;
    }

    /// Adds the lanes that `keep` selects.
    #[inline(always)]
    pub(crate) fn push<S: Simd>(&mut self, values: f32x16<S>, keep: mask32x16<S>) {
        values.compress(keep).store_slice(&mut self.buffer[self.len..self.len + LANES]);
        self.len += keep.to_bitmask().count_ones() as usize;
    }

    /// The `k`-th greatest logit of `row`, counting from one.
    pub(crate) fn kth_greatest(&mut self, row: Row<'_>, k: usize) -> f32 {
        // At least k logits reach the k-th greatest of the blocks' maxima, and seldom many more.
        let mut floor = f32::NEG_INFINITY;
        if k <= row.maxima.len() {
            self.reset(row);
            self.len = row.maxima.len();
            self.buffer[..self.len].copy_from_slice(row.maxima);
            floor = dispatch!(Level::new(), simd => self.select::<_, true>(simd, k as f32));
        }
        self.reset(row);
        dispatch!(Level::new(), simd => {
            self.gather(simd, row, floor);
            self.select::<_, true>(simd, k as f32)
        })
    }

    /// The first value, in descending order, at which the running sum reaches `target`; or else the least.
    pub(crate) fn value_at_sum(&mut self, target: f32) -> f32 {
        dispatch!(Level::new(), simd => self.select::<_, false>(simd, target))
    }

    /// Moves the `values` that exceed `pivot` to the front, and returns their number. The pile must have room for all.
    #[inline(always)]
    pub(crate) fn partition<S: Simd>(&mut self, simd: S, values: &mut [f32], pivot: f32) -> usize {
        let (mut above, whole) = (0, values.len() / LANES * LANES);
        self.len = 0;
        // A store reaches no further than the vector that has just been loaded.
        for start in (0..whole).step_by(LANES) {
            let lanes = f32x16::from_slice(simd, &values[start..start + LANES]);
            let greater = lanes.simd_gt(pivot);
            self.push(lanes, !greater);
            lanes.compress(greater).store_slice(&mut values[above..above + LANES]);
            above += greater.to_bitmask().count_ones() as usize;
        }
        values[above..whole].copy_from_slice(&self.buffer[..self.len]);
        for index in whole..values.len() {
            if values[index] > pivot {
                values.swap(above, index);
                above += 1;
            }
        }
        above
    }

    #[inline(always)]
    fn gather<S: Simd>(&mut self, simd: S, row: Row<'_>, floor: f32) {
        for (block, &max) in row.maxima.iter().enumerate() {
            if max >= floor {
                for logits in vectors(simd, row.block(block)) {
                    self.push(logits, logits.simd_ge(floor));
                }
            }
        }
    }

    /// Consumes a pile that is not empty. A value adds one to the running sum if `COUNT`, and otherwise itself.
    #[inline(always)]
    fn select<S: Simd, const COUNT: bool>(&mut self, simd: S, mut target: f32) -> f32 {
        let (zero, one) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
        loop {
            let (len, pivot) = (self.len, self.pivot());
            // NaN fails every comparison, so the padding is never counted or kept.
            self.buffer[len..len + LANES].fill(f32::NAN);
            let padded = len.next_multiple_of(LANES);
            let (mut above, mut equal) = (zero, zero);
            for lanes in self.buffer[..padded].as_chunks::<LANES>().0 {
                let values = f32x16::load_array_ref(simd, lanes);
                let shares = if COUNT { one } else { values };
                above += values.simd_gt(pivot).select(shares, zero);
                equal += values.simd_eq(pivot).select(shares, zero);
            }
            let (above, equal) = (above.reduce_sum(), equal.reduce_sum());
            let go_up = above >= target;
            if !go_up {
                target -= above + equal;
                if target <= 0.0 {
                    return pivot;
                }
            }
            self.len = 0;
            for start in (0..padded).step_by(LANES) {
                let values = f32x16::from_slice(simd, &self.buffer[start..start + LANES]);
                self.push(values, if go_up { values.simd_gt(pivot) } else { values.simd_lt(pivot) });
            }
            if self.len == 0 {
                return pivot;
            }
        }
    }

    /// The median of a few evenly spaced values.
    fn pivot(&self) -> f32 {
        let mut samples = [1, 3, 5, 7, 9].map(|tenths| self.buffer[self.len * tenths / 10]);
        samples.sort_unstable_by(f32::total_cmp);
        samples[2]
    }
}
