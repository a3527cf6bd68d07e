//! The layout of activations for a product: tiles of eight tokens, in the number format that the weights multiply.
//!
//! A tile is a run of records, each with one 64-byte line of consecutive columns for each token. An int8 record holds
//! one group, and ends in a ninth line with each token's scale and the sum of its values as quantized. A token is
//! encoded from its own values alone, so its neighbours cannot change its result.
//!
//! A norm's output tends to have one value far above the rest, which would cost its whole group several bits. So an int8
//! tile starts with a line that holds each token's largest value as a float, and its record has a zero in that place.

use std::mem::MaybeUninit;
use std::ops::Range;

use russet_kernels::Result;

use crate::device::Device;
use crate::pages::Shared;
use crate::simd::{Kernel, Simd, prefetch_to_write};
use crate::tensor::{Buffer, Tensor};

/// Tokens in a tile.
pub(super) const TILE: usize = 8;
/// Columns that are encoded together. Rows are padded with zeros to a multiple of it.
pub(super) const UNIT: usize = 64;
/// Bytes for one token in a record.
pub(super) const LINE: usize = 64;
pub(super) const FLOAT_RECORD: usize = TILE * LINE;
pub(super) const INT8_RECORD: usize = FLOAT_RECORD + LINE;

/// The activations of a block stay in a core's second-level cache while the weights stream past.
const BLOCK_BYTES: usize = 400 << 10;
/// A block has enough tokens that fetching the weights once for it costs less than the arithmetic.
const LEAST_BLOCK_TILES: usize = 8;

/// The value of a row that is kept out of its group.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Outlier {
    pub column: u32,
    pub value: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OperandKind {
    Int8By32,
    Int8By64,
    Bf16,
    F32,
}

impl OperandKind {
    /// The bytes that a unit of columns takes in a tile.
    #[inline(always)]
    fn unit_bytes(self) -> usize {
        match self {
            Self::Int8By32 => 2 * INT8_RECORD,
            Self::Int8By64 => INT8_RECORD,
            Self::Bf16 => 2 * FLOAT_RECORD,
            Self::F32 => 4 * FLOAT_RECORD,
        }
    }

    #[inline(always)]
    fn is_int8(self) -> bool {
        matches!(self, Self::Int8By32 | Self::Int8By64)
    }

    /// The bytes of a tile, with the line of outliers.
    #[inline(always)]
    fn tile_bytes(self, columns: usize) -> usize {
        LINE + columns.div_ceil(UNIT) * self.unit_bytes()
    }
}

/// Activations in each of the kinds that a matrix needs: one, unless its parts are quantized differently.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    kinds: &'a [OperandKind],
    data: Shared<u8>,
    tile_bytes: usize,
    pub columns: usize,
    pub rows: usize,
    /// Where these rows are in the operand that they were taken from.
    pub first_row: usize,
}

impl<'a> Operand<'a> {
    /// Room for `[rows, columns]` activations, and the buffer that must outlive it.
    pub fn new(device: &Device, kinds: &'a [OperandKind], rows: usize, columns: usize) -> Result<(Self, Buffer)> {
        let tile_bytes = kinds.iter().map(|kind| kind.tile_bytes(columns)).sum();
        let buffer = device.buffers.take(rows.div_ceil(TILE) * tile_bytes)?;
        Ok((Self { kinds, data: buffer.start(), tile_bytes, columns, rows, first_row: 0 }, buffer))
    }

    /// Encodes `rows` rows, each from the row of `x` that `source` gives, if any.
    pub fn encode(
        device: &Device,
        kinds: &'a [OperandKind],
        x: &Tensor,
        rows: usize,
        source: impl Fn(usize) -> Option<usize> + Sync,
    ) -> Result<(Self, Buffer)> {
        let (operand, buffer) = Self::new(device, kinds, rows, x.width)?;
        let (values, width) = (x.as_ref(), x.width);
        let row = move |row| (row < rows).then(|| source(row)).flatten().map(|row| &values[row * width..][..width]);
        let task =
            move |tile| EncodeTile { operand, tile, rows: std::array::from_fn(|token| row(tile * TILE + token)) };
        // SAFETY: each task writes its own tile.
        unsafe { device.run(operand.tiles(), task) };
        Ok((operand, buffer))
    }

    /// Some of the rows, from the start of a tile.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let data = self.data.offset(rows.start / TILE * self.tile_bytes);
        Self { data, rows: rows.len(), first_row: self.first_row + rows.start, ..self }
    }

    /// How many blocks to multiply it in: a multiple of `parts`.
    pub fn blocks(self, parts: usize) -> usize {
        self.tiles().div_ceil((BLOCK_BYTES / self.tile_bytes).max(LEAST_BLOCK_TILES)).next_multiple_of(parts)
    }

    pub fn block(self, index: usize, count: usize) -> Self {
        let edge = |index: usize| (self.tiles() * index / count * TILE).min(self.rows);
        self.rows(edge(index)..edge(index + 1))
    }

    #[inline(always)]
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE)
    }

    /// A tile's first record. The line before it holds the outliers.
    #[inline(always)]
    pub fn tile(&self, kind: OperandKind, tile: usize) -> *mut u8 {
        let before = self.kinds.iter().take_while(|&&other| other != kind).map(|other| other.tile_bytes(self.columns));
        self.data.at(tile * self.tile_bytes + before.sum::<usize>() + LINE)
    }

    /// Its addresses.
    pub fn memory(&self) -> Range<usize> {
        self.data.at(0).addr()..self.data.at(self.tiles() * self.tile_bytes).addr()
    }

    /// Fetches the lines that hold one unit of a tile's first `tokens`.
    #[inline(always)]
    pub fn prepare_to_write(&self, tile: usize, tokens: usize, unit: usize) {
        for &kind in self.kinds {
            let start = self.tile(kind, tile).wrapping_add(unit * kind.unit_bytes());
            let record_bytes = if kind.is_int8() { INT8_RECORD } else { FLOAT_RECORD };
            for record in (0..kind.unit_bytes()).step_by(record_bytes) {
                for line in (0..tokens).chain(TILE..record_bytes / LINE) {
                    prefetch_to_write(start.wrapping_add(record + line * LINE));
                }
            }
        }
    }

    /// Encodes one unit of one row. The first unit records the row's `outlier`, and the unit that has it leaves it out.
    ///
    /// # Safety
    /// Both are in range, and nothing else uses that part of the operand.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, row: usize, unit: usize, whole: &[f32; UNIT], outlier: Option<Outlier>) {
        let token = row % TILE;
        for &kind in self.kinds {
            let (tile, mut values, mut rest) = (self.tile(kind, row / TILE), whole, MaybeUninit::uninit());
            if let Some(Outlier { column, .. }) =
                outlier.filter(|at| kind.is_int8() && at.column as usize / UNIT == unit)
            {
                let rest = rest.write(*whole);
                rest[column as usize % UNIT] = 0.0;
                values = rest;
            }
            unsafe {
                if unit == 0 {
                    tile.sub(LINE).cast::<Outlier>().add(token).write(outlier.unwrap_or_default());
                }
                let records = tile.add(unit * kind.unit_bytes());
                let line = records.add(token * LINE);
                match kind {
                    OperandKind::Int8By32 => {
                        quantize::<S, 32>(values.as_ptr(), records, token);
                        quantize::<S, 32>(values[32..].as_ptr(), records.add(INT8_RECORD), token);
                    }
                    OperandKind::Int8By64 => quantize::<S, 64>(values.as_ptr(), records, token),
                    OperandKind::Bf16 => {
                        for (record, values) in values.as_chunks::<32>().0.iter().enumerate() {
                            line.add(record * FLOAT_RECORD).cast::<[u16; 32]>().write(to_bf16(values));
                        }
                    }
                    OperandKind::F32 => {
                        for (record, values) in values.as_chunks::<16>().0.iter().enumerate() {
                            line.add(record * FLOAT_RECORD).cast::<[f32; 16]>().write(*values);
                        }
                    }
                }
            }
        }
    }
}

/// Rounds to nearest even. It vectorises only because the result is a value, which cannot overlap the input.
#[inline(always)]
fn to_bf16(values: &[f32; 32]) -> [u16; 32] {
    let mut rounded = [0; 32];
    for (to, value) in rounded.iter_mut().zip(values) {
        let bits = value.to_bits();
        *to = (bits.wrapping_add(0x7FFF + ((bits >> 16) & 1)) >> 16) as u16;
    }
    rounded
}

#[inline(always)]
unsafe fn quantize<S: Simd, const GROUP: usize>(values: *const f32, record: *mut u8, token: usize) {
    unsafe {
        // The floor keeps the reciprocal finite for a group of zeros.
        let mut peak = S::splat(1e-30);
        for column in (0..GROUP).step_by(S::LANES) {
            peak = S::max(peak, S::abs(S::load(values.add(column))));
        }
        let peak = S::greatest(peak);
        let (scale, inverse) = (peak * (1.0 / 127.0), S::splat(127.0 / peak));
        let mut sums = S::splat(0.0);
        for column in (0..GROUP).step_by(S::LANES) {
            let codes = S::round(S::mul(S::load(values.add(column)), inverse));
            S::store_i8(record.add(token * LINE + column), codes);
            sums = S::add(sums, S::to_float(codes));
        }
        record.add(FLOAT_RECORD).cast::<[f32; 2]>().add(token).write([scale, scale * S::total(sums)]);
    }
}

/// The first of the values that are furthest from zero. Magnitudes order as their bits do, which vectorises.
#[inline(always)]
fn largest(values: &[f32]) -> Outlier {
    let magnitude = |value: &f32| value.abs().to_bits() as i32;
    let (mut peak, mut column) = (0, u32::MAX);
    for value in values {
        peak = peak.max(magnitude(value));
    }
    for (index, value) in values.iter().enumerate() {
        column = column.min(if magnitude(value) == peak { index as u32 } else { u32::MAX });
    }
    Outlier { column, value: values[column as usize] }
}

struct EncodeTile<'a> {
    operand: Operand<'a>,
    tile: usize,
    rows: [Option<&'a [f32]>; TILE],
}

impl Kernel for EncodeTile<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        for (row, values) in (self.tile * TILE..).zip(self.rows) {
            let Some(values) = values else { continue };
            let outlier =
                if self.operand.kinds.iter().any(|kind| kind.is_int8()) { Some(largest(values)) } else { None };
            let (units, rest) = values.as_chunks::<UNIT>();
            for (unit, values) in units.iter().enumerate() {
                unsafe { self.operand.write::<S>(row, unit, values, outlier) };
            }
            if !rest.is_empty() {
                let mut padded = [0.0; UNIT];
                padded[..rest.len()].copy_from_slice(rest);
                unsafe { self.operand.write::<S>(row, units.len(), &padded, outlier) };
            }
        }
    }
}
