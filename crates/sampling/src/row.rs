//! One position's logits, seen as blocks.
//!
//! Each block's maximum is found once, and later passes skip the blocks that cannot matter. An edit copies only the
//! block that it touches.

use fearless_simd::{Level, dispatch, f32x16, mask32x16, prelude::*};

use crate::Mask;

/// The lanes of a vector. The same on every processor, so that sums have one order.
pub(crate) const LANES: usize = 16;
pub(crate) const BLOCK: usize = 4 * LANES;
pub(crate) type Block = [f32; BLOCK];

const MASKED: Block = [f32::NEG_INFINITY; BLOCK];

/// Edited logits stay within this, so that no difference of two and no sum of a vocabulary overflows.
const LARGEST_LOGIT: f32 = 1e30;

/// The logits cannot be turned into probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the model's logits are not finite")]
pub struct NotFinite;

/// Where a block's logits are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    /// In the model's output.
    Own,
    /// At this index of the copies.
    Copy(u32),
    /// Nowhere: all are masked.
    Masked,
}

/// The memory behind a [`Row`], kept from one row to the next.
#[derive(Debug, Default)]
pub(crate) struct RowBuffers {
    slots: Vec<Slot>,
    copies: Vec<Block>,
    maxima: Vec<f32>,
}

/// Logits that can be edited.
pub(crate) struct Draft<'a> {
    logits: &'a [f32],
    buffers: &'a mut RowBuffers,
}

impl<'a> Draft<'a> {
    /// Starts from `logits`; with `allowed`, every other token is masked.
    pub(crate) fn new(logits: &'a [f32], allowed: Option<&[u32]>, buffers: &'a mut RowBuffers) -> Self {
        let (whole, tail) = logits.as_chunks::<BLOCK>();
        buffers.slots.clear();
        buffers.slots.resize(whole.len(), if allowed.is_some() { Slot::Masked } else { Slot::Own });
        buffers.slots.resize(logits.len().div_ceil(BLOCK), Slot::Masked);
        buffers.copies.clear();
        let mut draft = Self { logits, buffers };
        match allowed {
            Some(tokens) => tokens.iter().for_each(|&token| *draft.logit(token) = logits[token as usize]),
            None if tail.is_empty() => {}
            None => draft.copy(whole.len())[..tail.len()].copy_from_slice(tail),
        }
        draft
    }

    /// Starts from the `logits` of the tokens in `mask`.
    pub(crate) fn within(logits: &'a [f32], mask: &Mask, buffers: &'a mut RowBuffers) -> Self {
        let mut draft = Self::new(logits, None, buffers);
        dispatch!(Level::new(), simd => draft.keep_only(simd, mask));
        draft
    }

    /// Only a block that `mask` splits is copied.
    #[inline(always)]
    fn keep_only<S: Simd>(&mut self, simd: S, mask: &Mask) {
        let masked = f32x16::splat(simd, f32::NEG_INFINITY);
        for block in 0..self.buffers.slots.len() {
            match u64::from(mask.word(2 * block)) | u64::from(mask.word(2 * block + 1)) << 32 {
                u64::MAX => {}
                0 => self.buffers.slots[block] = Slot::Masked,
                bits => {
                    for (part, lanes) in self.copy(block).as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                        let keep = mask32x16::from_bitmask(simd, bits >> (part * LANES) & 0xffff);
                        keep.select(f32x16::load_array_ref(simd, lanes), masked).store_array(lanes);
                    }
                }
            }
        }
    }

    /// Changes a logit, unless it is masked.
    pub(crate) fn edit(&mut self, token: u32, change: impl FnOnce(f32) -> f32) {
        let logit = self.logit(token);
        if logit.is_finite() {
            *logit = change(*logit).clamp(-LARGEST_LOGIT, LARGEST_LOGIT);
        }
    }

    pub(crate) fn mask(&mut self, token: u32) {
        *self.logit(token) = f32::NEG_INFINITY;
    }

    /// Ends the editing, with the one pass that reads every logit.
    pub(crate) fn finish(self) -> Result<Row<'a>, NotFinite> {
        let RowBuffers { slots, copies, maxima } = self.buffers;
        let blocks = Blocks { own: self.logits.as_chunks().0, slots, copies };
        maxima.resize(slots.len(), 0.0);
        let max = dispatch!(Level::new(), simd => find_maxima(simd, blocks, maxima));
        if max.is_finite() { Ok(Row { blocks, maxima, max }) } else { Err(NotFinite) }
    }

    fn logit(&mut self, token: u32) -> &mut f32 {
        &mut self.copy(token as usize / BLOCK)[token as usize % BLOCK]
    }

    #[inline(always)]
    fn copy(&mut self, block: usize) -> &mut Block {
        let RowBuffers { slots, copies, .. } = &mut *self.buffers;
        let index = match slots[block] {
            Slot::Copy(index) => index as usize,
            slot => {
                copies.push(if slot == Slot::Own { self.logits.as_chunks().0[block] } else { MASKED });
                copies.len() - 1
            }
        };
        slots[block] = Slot::Copy(index as u32);
        &mut copies[index]
    }
}

#[derive(Clone, Copy)]
struct Blocks<'a> {
    own: &'a [Block],
    slots: &'a [Slot],
    copies: &'a [Block],
}

impl<'a> Blocks<'a> {
    #[inline(always)]
    fn get(self, block: usize) -> &'a Block {
        match self.slots[block] {
            Slot::Own => &self.own[block],
            Slot::Copy(index) => &self.copies[index as usize],
            Slot::Masked => &MASKED,
        }
    }
}

/// Logits without a NaN, padded with masked ones to whole blocks.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    blocks: Blocks<'a>,
    /// The greatest logit of each block.
    pub(crate) maxima: &'a [f32],
    /// The greatest logit; finite.
    pub(crate) max: f32,
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub(crate) fn block(self, block: usize) -> &'a Block {
        self.blocks.get(block)
    }

    /// The tokens whose logits are at least `floor`, in order, with those logits.
    pub(crate) fn tokens_from(self, floor: f32) -> impl Iterator<Item = (u32, f32)> + 'a {
        let blocks = self.maxima.iter().enumerate().filter(move |&(_, &max)| max >= floor);
        blocks.flat_map(move |(block, _)| {
            ((block * BLOCK) as u32..).zip(self.block(block).iter().copied()).filter(move |&(_, logit)| logit >= floor)
        })
    }

    /// The number of logits greater than `logit`.
    pub(crate) fn count_above(self, logit: f32) -> u32 {
        dispatch!(Level::new(), simd => count_above(simd, self, logit))
    }
}

#[inline(always)]
pub(crate) fn vectors<S: Simd>(simd: S, block: &Block) -> [f32x16<S>; 4] {
    let parts = block.as_chunks::<LANES>().0;
    [
        f32x16::load_array_ref(simd, &parts[0]),
        f32x16::load_array_ref(simd, &parts[1]),
        f32x16::load_array_ref(simd, &parts[2]),
        f32x16::load_array_ref(simd, &parts[3]),
    ]
}

/// Fills `maxima` and returns the greatest of them, or NaN if any logit is NaN.
#[inline(always)]
fn find_maxima<S: Simd>(simd: S, blocks: Blocks<'_>, maxima: &mut [f32]) -> f32 {
    // A maximum may drop a NaN; a sum keeps it.
    let mut sum = f32x16::splat(simd, 0.0);
    let mut greatest = f32x16::splat(simd, f32::NEG_INFINITY);
    for (block, maximum) in maxima.iter_mut().enumerate() {
        if blocks.slots[block] == Slot::Masked {
            *maximum = f32::NEG_INFINITY;
            continue;
        }
        let [a, b, c, d] = vectors(simd, blocks.get(block));
        let lanes = a.max(b).max(c.max(d));
        *maximum = lanes.reduce_max();
        greatest = greatest.max(lanes);
        sum += (a + b) + (c + d);
    }
    if sum.reduce_sum().is_nan() { f32::NAN } else { greatest.reduce_max() }
}

#[inline(always)]
fn count_above<S: Simd>(simd: S, row: Row<'_>, logit: f32) -> u32 {
    let mut count = 0;
    for (block, &max) in row.maxima.iter().enumerate() {
        if max > logit {
            for lanes in vectors(simd, row.block(block)) {
                count += lanes.simd_gt(logit).to_bitmask().count_ones();
            }
        }
    }
    count
}
