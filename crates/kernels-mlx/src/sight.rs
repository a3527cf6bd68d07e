//! Where a group's keys and values go, and which of them each token sees.

use mlx_rs::Array;
use mlx_rs::ops::arange;
use russet_kernels::AttentionSpec;

use crate::group::{Group, Member};
use crate::ops::{Result, dim, indices};

/// Metal has one fused attention kernel for spans of up to this many rows, and another for longer ones.
pub(crate) const FEW_QUERIES: usize = 8;

/// Which positions a layer's tokens see.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sight {
    Causal,
    Window(usize),
    /// Causal, but for position 0.
    Drafting,
}

impl Sight {
    pub fn of(spec: &AttentionSpec) -> Self {
        if spec.drafting { Self::Drafting } else { spec.window.map_or(Self::Causal, Self::Window) }
    }
}

pub(crate) enum Mask {
    /// For one slot, whose last cell sees every key.
    Causal,
    /// `[slots, heads or 1, depth, keys]`, true where a cell sees a key.
    Array(Array),
}

pub(crate) struct View {
    /// How many rows, at the group's end, are stored.
    pub stored: usize,
    /// Where each one's key and value go: `[stored, 2]` entries of the buffer's array, and as many rows of it.
    pub targets: [Array; 2],
    /// The array's rows that all targets lie within.
    pub extent: usize,
    /// The array's rows that are attended to.
    pub seen: usize,
    /// Whether the span would overwrite rows of a ring that it needs. It then attends to the ring as it was, followed
    /// by its own keys.
    pub overruns: bool,
    pub mask: Mask,
}

impl View {
    pub fn new(group: &Group, sight: Sight, heads: usize) -> Result<Self> {
        let end = group.members.iter().map(Member::end).max().unwrap_or_default();
        let sight = if matches!(sight, Sight::Window(window) if end <= window) { Sight::Causal } else { sight };
        let ring = if matches!(sight, Sight::Window(_)) { group.ring } else { usize::MAX };
        let overruns = group.is_long && end > ring;
        let stored = if overruns { group.rows.len().min(ring) } else { group.rows.len() };
        let seen = if overruns { group.members[0].start } else { end }.min(ring);

        let rows = || {
            let rows = group.members.iter().flat_map(|member| (member.start..member.end()).map(|at| (member.slot, at)));
            rows.skip(group.rows.len() - stored)
        };
        let pairs = |values: Vec<usize>| Array::from_iter(values.into_iter().map(dim), &[dim(stored), 2]);
        let targets = [
            pairs(rows().flat_map(|(slot, _)| [slot, group.buffer.slots + slot]).collect()),
            pairs(rows().flat_map(|(_, position)| [position % ring; 2]).collect()),
        ];
        Ok(Self {
            stored,
            targets,
            extent: end.min(ring),
            seen,
            overruns,
            mask: mask(group, sight, heads, end, seen, overruns)?,
        })
    }
}

fn mask(group: &Group, sight: Sight, heads: usize, end: usize, seen: usize, overruns: bool) -> Result<Mask> {
    let (slots, depth, ring) = (group.buffer.slots, group.grid.depth, group.ring);
    // The kernel for few queries needs each slot's mask for each head. Otherwise every layer would make that copy.
    let heads = if slots > 1 && depth <= FEW_QUERIES { heads } else { 1 };
    let cells = group.by_slot().flat_map(|member| {
        let position = move |cell| member.map_or(end, |member| member.end().min(member.start + cell + 1)) - 1;
        (0..heads).flat_map(move |_| (0..depth).map(position))
    });
    let positions: Vec<usize> = cells.collect();
    let each = |value: &dyn Fn(usize) -> usize| {
        Array::from_iter(positions.iter().map(|&at| dim(value(at))), &[slots, heads, depth, 1].map(dim))
    };
    let between =
        |keys: Array, first: &dyn Fn(usize) -> usize| keys.le(each(&|at| at))?.logical_and(keys.ge(each(first))?);
    let rows = || arange::<i32, i32>(0, dim(seen), None);
    Ok(Mask::Array(match sight {
        Sight::Causal if slots == 1 => return Ok(Mask::Causal),
        // Even sequences of one length need this. Without a mask, a Metal kernel of MLX 0.32.2 gives each of them the
        // first one's keys and values, from 8,192 positions on (ml-explore/mlx#4431).
        Sight::Causal => rows()?.le(each(&|at| at))?,
        Sight::Drafting => between(rows()?, &|at| at.min(1))?,
        Sight::Window(window) if overruns => {
            let start = group.members[0].start;
            let held = (0..seen).map(|row| row + (start - 1 - row) / ring * ring);
            between(indices(held.chain(start..end)), &|at| (at + 1).saturating_sub(window))?
        }
        // A row that holds a later position of the span, or a rejected draft, seems older than the window.
        Sight::Window(window) => {
            let ages = each(&|at| at + ring).subtract(rows()?)?.remainder(Array::from_int(dim(ring)))?;
            ages.lt(each(&|at| window.min(at + 1)))?
        }
    }))
}
