//! Recurrent layers.
//!
//! Decoding and verifying spans advance side by side, a lane for each slot. A long span is cut into lanes that follow
//! one another. Where there are drafts, the state stays as it is and the changes that the lanes would make are logged.
//! The next step applies those that were accepted, so rolling back costs nothing and needs no snapshots.

mod rule;

use mlx_rs::ops::{conv1d, select, sigmoid};
use mlx_rs::{Array, Dtype};
use russet_kernels::DeltaSpec;

use self::rule::{Changes, Tokens, Triangle};
use crate::formulas::Formulas;
use crate::grid::{Grid, Lane, leading_cells};
use crate::group::Group;
use crate::history::Table;
use crate::layout::{Layout, Place};
use crate::norms::{Constant, Norm};
use crate::ops::{Result, after, dim, indices, join, narrow, replace, shaped, size, split};
use crate::step::Step;

/// The rows in a lane of a long span.
const CHUNK: usize = 64;

/// How a group goes through every recurrent layer.
pub(crate) struct Schedule {
    grid: Grid,
    triangle: Triangle,
    /// The cells that are not padding: for each lane of a long span, or else for all at once.
    live: Vec<Array>,
    /// The cells of the log that were accepted, if any were.
    accepted: Option<Array>,
    /// The slots that have a span, unless all do.
    present: Option<Array>,
}

impl Schedule {
    fn new(group: &Group) -> Self {
        let grid = Grid::new(if group.is_long {
            let (rows, drafts) = (group.rows.len(), group.members[0].drafts);
            let known = rows - drafts;
            let chunks = (0..known).step_by(CHUNK).map(|first| Lane { first, rows: CHUNK.min(known - first) });
            chunks.chain((drafts > 0).then_some(Lane { first: known, rows: drafts })).collect()
        } else {
            group.grid.lanes.clone()
        });
        let rows: Vec<_> = grid.lanes.iter().map(|lane| lane.rows).collect();
        let accepted: Vec<_> =
            group.by_slot().map(|member| member.map_or(0, |member| member.start - member.marks.settled)).collect();
        Self {
            triangle: Triangle::new(grid.depth),
            live: rows.chunks(group.buffer.slots).map(|rows| leading_cells(rows, grid.depth)).collect(),
            accepted: accepted.iter().max().filter(|&&most| most > 0).map(|&most| leading_cells(&accepted, most)),
            present: rows.contains(&0).then(|| leading_cells(&rows, 1)),
            grid,
        }
    }
}

/// A recurrent layer.
pub struct Delta {
    spec: DeltaSpec,
    /// The place of the convolution's history. The state's and the log's follow it.
    place: usize,
    convolution: Constant,
    rates: Array,
    offsets: Array,
    /// For each value head, its query head and then its key head.
    head_sources: Array,
    unit_length: Norm,
    norm: Norm,
}

impl Delta {
    pub(crate) fn new(spec: &DeltaSpec, layout: &mut Layout) -> Self {
        let &DeltaSpec { key_heads, value_heads: heads, key_dim, value_dim, .. } = spec;
        let place = layout.add(Place::History { back: spec.taps() - 1, width: spec.channels() });
        layout.add(Place::Recurrent { heads, rows: key_dim, width: value_dim });
        layout.add(Place::Log { heads, width: Changes::width(key_dim, value_dim) });
        let per_head = |values: &[f32]| Array::from_slice(values, &[dim(heads), 1, 1]);
        let sources = (0..heads).map(|head| head / (heads / key_heads));
        let key_width = key_dim as f32;
        Self {
            place,
            convolution: Constant::new(&spec.convolution, &[spec.channels(), spec.taps(), 1]),
            rates: per_head(&spec.decay_rates),
            offsets: per_head(&spec.decay_offsets),
            head_sources: indices(sources.flat_map(|head| [head, key_heads + head])),
            unit_length: Norm::load(&vec![key_width.sqrt().recip(); key_dim], 1e-6 / key_width),
            // Queries are not divided by `sqrt(key_dim)`. To this norm, that is the same as a smaller epsilon.
            norm: Norm::load(&spec.norm.weight, spec.norm.epsilon * key_width),
            spec: spec.clone(),
        }
    }

    pub(crate) fn apply(&self, input: &Array, step: &Step, formulas: &Formulas) -> Result<Array> {
        let (rows, heads, width) = (size(input, 0), self.spec.value_heads, self.spec.value_dim);
        let parts = input.split_at_indices(&[0, heads * width].map(|offset| dim(self.spec.channels() + offset)), 1)?;
        let results = step.groups.iter().map(|group| {
            let schedule = group.schedule.get_or_init(|| Schedule::new(group));
            let own = |part: usize| narrow(&parts[part], 0, group.rows.clone());
            let tokens = self.prepare(own(0)?, own(2)?, group, schedule, formulas)?;
            self.advance(tokens, group, schedule, formulas)
        });
        let results = shaped(join(results.collect::<Result<_>>()?, 0)?, [rows, heads, width])?;
        step.wrote(self.place..self.place + 3);
        formulas.narrow_swiglu.of([&parts[1], &shaped(self.norm.apply(&results)?, [rows, heads * width])?])
    }

    fn prepare(
        &self,
        qkv: Array,
        ba: Array,
        group: &Group,
        schedule: &Schedule,
        formulas: &Formulas,
    ) -> Result<Tokens> {
        let (&DeltaSpec { key_heads, value_heads, key_dim, .. }, grid) = (&self.spec, &schedule.grid);
        let inputs = Table::new(group, self.place, Some(qkv))?.look_back(grid, self.spec.taps() - 1)?;
        let mixed = conv1d(&inputs, self.convolution.like(&inputs)?, 1, 0, 1, dim(self.spec.channels()))?;
        let parts = formulas.wide_silu.of([&mixed])?.split_at_indices(&[dim(2 * key_heads * key_dim)], 2)?;
        let probes = self.unit_length.apply(&grid.heads_first(parts[0].clone(), 2 * key_heads)?)?;
        let probes =
            shaped(probes.take_axis(&self.head_sources, 1)?, [grid.lanes.len(), value_heads, 2 * grid.depth, key_dim])?;
        let [b, a] = split(&grid.spread(ba.as_dtype(Dtype::Float32)?, 2 * value_heads)?, 1)?;
        let log_decays = formulas.log_decay.of([&a, &self.rates, &self.offsets])?;
        let values = grid.heads_first(parts[1].clone(), value_heads)?;
        Tokens::new(probes, values, log_decays, sigmoid(b)?, &schedule.triangle, formulas)
    }

    fn advance(&self, tokens: Tokens, group: &Group, schedule: &Schedule, formulas: &Formulas) -> Result<Array> {
        let arrays = &mut group.buffer.arrays.borrow_mut()[self.place..self.place + 3];
        let [_, state, log] = arrays else { unreachable!() };
        if let Some(accepted) = &schedule.accepted {
            let changes = Changes::unpack(&narrow(log, 2, 0..size(accepted, 2))?, self.spec.key_dim)?;
            *state = changes.apply(state, accepted, formulas)?;
        }
        let mut results = Vec::new();
        for (tokens, live) in tokens.split(schedule.live.len())?.into_iter().zip(&schedule.live) {
            let (result, changes) = tokens.run(state, formulas)?;
            results.push(result);
            if !group.logs() || results.len() < schedule.live.len() {
                *state = changes.apply(state, live, formulas)?;
                continue;
            }
            let packed = changes.pack(schedule.grid.depth.min(size(log, 2)))?;
            let updated = replace(log, [0, 1, 2, 3].map(|axis| 0..size(&packed, axis)), &packed)?;
            *log = match &schedule.present {
                Some(present) => select(present, updated, &*log)?,
                None => updated,
            };
        }
        after(&schedule.grid.collect(join(results, 0)?)?, arrays)
    }
}
