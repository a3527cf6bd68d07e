//! The arrays that hold the memory of sequences, and moving sequences between them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::ops::zeros_dtype;
use mlx_rs::transforms::async_eval;

use crate::layout::Layout;
use crate::ops::{Result, dim, indices, mlx_dtype, replace, size, slice};
use crate::store::{Activity, State, States};

/// Copies beyond this size are started a few layers at a time, so that old layers are freed as new ones are made.
const COPY_BATCH_BYTES: usize = 64 << 20;

/// The memory of one or more sequences, each in a slot, from position zero.
pub(crate) struct Buffer {
    pub slots: usize,
    pub capacity: usize,
    /// One for each of the layout's places.
    ///
    /// These must be the only lasting references to the arrays, or MLX copies them to write to them.
    pub arrays: RefCell<Vec<Array>>,
    /// The number of the last step that wrote to them.
    pub written_in: Cell<u64>,
}

/// A state's slot.
pub(crate) struct Home {
    pub buffer: Rc<Buffer>,
    pub slot: usize,
    /// A fork reads its source's slot until the next step copies it out, which happens before anything is written.
    borrowed: bool,
}

impl Home {
    pub fn lend(&self) -> Self {
        Self { buffer: self.buffer.clone(), slot: self.slot, borrowed: true }
    }
}

/// The first `length` positions of neighbouring slots, on their way to a new buffer.
struct Run<'a> {
    source: &'a Buffer,
    from: Range<usize>,
    to: usize,
    length: usize,
}

impl Buffer {
    /// A new buffer with a copy of each of `members`, and zeros for those that are empty.
    fn gather(members: &[&State], layout: &Layout, step: u64) -> Result<Self> {
        let (slots, capacity) = (members.len(), members[0].capacity);
        let mut runs: Vec<Run<'_>> = Vec::new();
        for (to, member) in members.iter().enumerate() {
            let Some(Home { buffer, slot, .. }) = member.home.as_ref().filter(|_| member.extent() > 0) else {
                continue;
            };
            match runs.last_mut() {
                Some(run)
                    if std::ptr::eq(run.source, &**buffer)
                        && (run.from.end, run.to + run.from.len()) == (*slot, to) =>
                {
                    run.from.end += 1;
                    run.length = run.length.max(member.extent());
                }
                _ => runs.push(Run { source: buffer, from: *slot..slot + 1, to, length: member.extent() }),
            }
        }
        let arrays = layout.places.iter().enumerate().map(|(index, &place)| {
            let (shape @ [_, heads, rows, width], dtype) = layout.array(place, slots, capacity);
            let mut array = zeros_dtype(&shape.map(dim), mlx_dtype(dtype))?;
            for run in &runs {
                let source = &run.source.arrays.borrow()[index];
                let region = |first: usize, rows| [first..first + run.from.len(), 0..heads, 0..rows, 0..width];
                if place.halves() == 1 {
                    // A slice that fills the new array would become it, and keep the rest of its source alive.
                    array = replace(&array, region(run.to, rows), &source.take_axis(indices(run.from.clone()), 0)?)?;
                    continue;
                }
                let rows = run.length.min(rows).min(size(source, 2));
                for half in 0..2 {
                    let part = slice(source, region(half * run.source.slots + run.from.start, rows))?;
                    array = replace(&array, region(half * slots + run.to, rows), &part)?;
                }
            }
            Ok(array)
        });
        Ok(Self { slots, capacity, arrays: RefCell::new(arrays.collect::<Result<_>>()?), written_in: step.into() })
    }
}

/// Gives the decoding states of each capacity one buffer, and every other state its own, copying only those whose
/// buffers are no longer right. Returns the buffers whose copies have yet to be evaluated.
pub(crate) fn settle(states: &mut States) -> Result<Vec<Rc<Buffer>>> {
    if !states.unsettled {
        return Ok(Vec::new());
    }
    let mut copies = Vec::new();
    for mut ids in households(states) {
        if is_settled(states, &ids) {
            continue;
        }
        // Old neighbours stay neighbours, to be copied together.
        ids.sort_by_key(|&id| states.all[id].home.as_ref().map(|home| (usize::MAX - home.buffer.slots, home.slot)));
        let members: Vec<&State> = ids.iter().map(|&id| &states.all[id]).collect();
        let buffer = Rc::new(Buffer::gather(&members, &states.layout, states.steps)?);
        if members.iter().any(|member| member.extent() > 0) {
            copies.push(buffer.clone());
        }
        for (slot, id) in ids.into_iter().enumerate() {
            states.all[id].home = Some(Home { buffer: buffer.clone(), slot, borrowed: false });
        }
    }
    states.unsettled = false;

    let mut batch = Vec::new();
    for place in 0..states.layout.places.len() {
        batch.extend(copies.iter().map(|buffer| buffer.arrays.borrow()[place].clone()));
        if batch.iter().map(Array::nbytes).sum::<usize>() > COPY_BATCH_BYTES {
            async_eval(&std::mem::take(&mut batch)).inspect_err(|_| states.lose_from(states.steps))?;
        }
    }
    Ok(copies)
}

/// The sets of states that should each have a buffer.
fn households(states: &States) -> Vec<Vec<usize>> {
    let (mut alone, mut together) = (Vec::new(), BTreeMap::<usize, Vec<usize>>::new());
    for (id, state) in states.all.iter().filter(|(_, state)| state.capacity > 0) {
        match state.activity {
            Activity::Decoding => together.entry(state.capacity).or_default().push(id),
            Activity::Prefilling | Activity::Shelved => alone.push(vec![id]),
        }
    }
    alone.into_iter().chain(together.into_values()).collect()
}

/// Whether these states, and no others, already fill one buffer of their capacity.
fn is_settled(states: &States, ids: &[usize]) -> bool {
    let first = &states.all[ids[0]];
    let Some(Home { buffer, .. }) = &first.home else { return false };
    let is_inside = |home: &Home| !home.borrowed && Rc::ptr_eq(&home.buffer, buffer);
    (buffer.slots, buffer.capacity) == (ids.len(), first.capacity)
        && ids.iter().all(|&id| states.all[id].home.as_ref().is_some_and(is_inside))
}
