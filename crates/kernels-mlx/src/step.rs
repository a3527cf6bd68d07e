//! What is worked out once for a batch: the order of its rows, and the small arrays that every layer uses.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::error::Exception;
use russet_kernels::{Batch, Input, Selection, Span};

use crate::buffer::{Buffer, settle};
use crate::group::{Group, Member, Memo};
use crate::images::Images;
use crate::ops::{Result, dim, join, mlx_dtype, pick, picker, slice};
use crate::rotary::Heads;
use crate::store::{Activity, Guess, States};

/// A step being built. Its rows are ordered by buffer, then by slot.
pub struct Step {
    /// Counted from one.
    pub(crate) number: u64,
    pub(crate) tokens: Array,
    /// Of those that the host knows.
    pub(crate) greatest_token: Option<u32>,
    pub(crate) images: Option<Images>,
    pub(crate) coordinates: Vec<[u32; 3]>,
    /// Whether each row's three coordinates are equal.
    pub(crate) axes_agree: bool,
    /// The offset of each head of each row, by the shape of a row and the axis.
    pub(crate) rotations: Memo<(Heads, usize), Array>,
    /// Picks the output rows.
    pub(crate) outputs: Option<Array>,
    pub(crate) selections: Option<Vec<Selection>>,
    pub(crate) tentative: bool,
    pub(crate) groups: Vec<Group>,
    /// Buffers that were just copied into, and that not every layer uses.
    bystanders: Vec<Rc<Buffer>>,
    /// How many layers have been built.
    layers: Cell<usize>,
    last_written: RefCell<Range<usize>>,
    written_aside: RefCell<Vec<usize>>,
}

impl Step {
    /// Extends the states of `batch`. `selected` holds the tokens that the previous step selects.
    pub(crate) fn new(batch: &Batch<'_>, states: &mut States, selected: Option<&Array>) -> Result<Self> {
        for span in batch.spans {
            admit(span, batch.tentative, states)?;
        }
        states.steps += 1;
        let mut bystanders = settle(states)?;

        let (mut groups, mut order, mut rows) = (Vec::new(), Vec::new(), 0);
        let mut ends = vec![0; batch.spans.len()];
        for (buffer, slots) in by_buffer(batch.spans, states) {
            let first = rows;
            let members = slots.iter().map(|&(slot, index)| {
                let (span, offset) = (&batch.spans[index], rows - first);
                let state = &states.all[span.state.0];
                rows += span.rows();
                ends[index] = rows;
                order.push(span);
                let follows = state.guess.filter(|_| span.start > state.length).map(|guess| guess.row);
                let (start, drafts, marks) = (span.start, span.drafts, state.marks);
                Member { slot, rows: offset..offset + span.rows(), start, drafts, marks, follows }
            });
            bystanders.retain(|other| batch.tentative || !Rc::ptr_eq(other, &buffer));
            buffer.written_in.set(states.steps);
            let group = Group::new(buffer, first, members.collect(), &states.layout);
            for (member, (_, index)) in group.members.iter().zip(slots) {
                let state = &mut states.all[batch.spans[index].state.0];
                state.guess = batch.tentative.then(|| Guess { end: member.end(), row: first + member.rows.start });
                if !batch.tentative {
                    (state.length, state.marks) = (member.end(), group.marks_after(member));
                }
            }
            groups.push(group);
        }

        let coordinates: Vec<_> =
            order.iter().flat_map(|span| (0..span.rows()).map(|offset| span.coordinates_at(offset))).collect();
        let outputs = batch.spans.iter().zip(ends).flat_map(|(span, end)| end - span.outputs..end);
        let known = order.iter().flat_map(|span| if let Input::Tokens(tokens) = span.input { tokens } else { &[] });
        let (rotations, layers, last_written, written_aside) = Default::default();
        Ok(Self {
            number: states.steps,
            greatest_token: known.max().copied(),
            tokens: tokens(&order.iter().map(|span| span.input).collect::<Vec<_>>(), selected)?,
            images: Images::of(&order, mlx_dtype(states.layout.dtype()))?,
            axes_agree: coordinates.iter().all(|at| *at == [at[0]; 3]),
            coordinates,
            rotations,
            outputs: picker(outputs.collect(), rows),
            selections: batch.selections.map(<[_]>::to_vec),
            tentative: batch.tentative,
            groups,
            bystanders,
            layers,
            last_written,
            written_aside,
        })
    }

    /// Counts a layer, and says whether the layers before it are a batch worth starting on an idle device. Each batch is
    /// three times all before it, which take about as long to run as it does to build.
    pub(crate) fn starts_batch(&self) -> bool {
        let before = self.layers.replace(self.layers.get() + 1);
        before.is_power_of_two() && before.ilog2().is_multiple_of(2)
    }

    /// Notes the places that a layer wrote. Its result depends on them, and so do all later layers' writes.
    pub(crate) fn wrote(&self, places: Range<usize>) {
        self.last_written.replace(places);
    }

    /// Notes a place that was written, and that the logits may not depend on.
    pub(crate) fn wrote_aside(&self, place: usize) {
        self.written_aside.borrow_mut().push(place);
    }

    /// What the step's result does not depend on. Left unevaluated, it would keep its sources alive.
    pub(crate) fn side_effects(&self) -> Result<Vec<Array>> {
        let aside = self.written_aside.borrow();
        let receipt = (!aside.is_empty()).then(|| self.receipt_for(&aside)).transpose()?;
        Ok(self.bystanders.iter().flat_map(|buffer| buffer.arrays.borrow().clone()).chain(receipt).collect())
    }

    /// The result of a step without logits.
    pub(crate) fn receipt(&self) -> Result<Array> {
        self.receipt_for(&self.last_written.borrow().clone().collect::<Vec<_>>())
    }

    /// A tiny array that depends on the writes to `places`.
    ///
    /// The buffers themselves will not do: MLX holds on to the outputs of an evaluation until all of it has finished,
    /// and the next step could then not write to them in place.
    fn receipt_for(&self, places: &[usize]) -> Result<Array> {
        let corners = self.groups.iter().flat_map(|group| {
            places.iter().map(|&place| slice(&group.buffer.arrays.borrow()[place], [0..1, 0..1, 0..1, 0..1]))
        });
        join(corners.collect::<Result<_>>()?, 0)?.negative()
    }
}

/// Checks a span, and decides whether its state is to share a buffer.
fn admit(span: &Span<'_>, tentative: bool, states: &mut States) -> Result<()> {
    let (state, layout) = (&states.all[span.state.0], &states.layout);
    if state.is_lost {
        return Err(Exception::custom("a sequence's memory was lost when an earlier step failed on the device"));
    }
    let continues = span.start == state.length || (tentative && span.start == state.extent());
    if !continues || layout.capacity_for(span.end()) > state.capacity {
        return Err(Exception::custom("a span must start at its state's length and end within its reservation"));
    }
    if span.drafts > layout.drafts.min(span.rows() - 1) || (tentative && span.rows() > 1) {
        return Err(Exception::custom("a span has too many guesses"));
    }
    // A short piece from the middle of a prompt is not worth two copies.
    let decodes = span.rows() <= layout.short_span() && (span.outputs > 0 || state.activity == Activity::Decoding);
    states.set_activity(span.state.0, if decodes { Activity::Decoding } else { Activity::Prefilling });
    Ok(())
}

/// The slot and the index of each span that uses a buffer, in the order of the slots.
type Members = Vec<(usize, usize)>;

fn by_buffer(spans: &[Span<'_>], states: &States) -> Vec<(Rc<Buffer>, Members)> {
    let mut buffers: Vec<(Rc<Buffer>, Members)> = Vec::new();
    for (index, span) in spans.iter().enumerate() {
        let home = states.all[span.state.0].home.as_ref().expect("a settled state with room has a home");
        match buffers.iter_mut().find(|(buffer, _)| Rc::ptr_eq(buffer, &home.buffer)) {
            Some((_, members)) => members.push((home.slot, index)),
            None => buffers.push((home.buffer.clone(), vec![(home.slot, index)])),
        }
    }
    buffers.iter_mut().for_each(|(_, members)| members.sort_unstable());
    buffers
}

/// The token of each row, picked from the pending tokens followed by the known ones.
fn tokens(inputs: &[Input<'_>], selected: Option<&Array>) -> Result<Array> {
    let selected = selected.filter(|_| inputs.iter().any(|input| matches!(input, Input::Pending(_))));
    let pending = selected.map_or(0, Array::size);
    let (mut known, mut sources) = (Vec::new(), Vec::new());
    for input in inputs {
        match *input {
            Input::Tokens(tokens) => {
                sources.extend((known.len()..).take(tokens.len()).map(|index| pending + index));
                known.extend_from_slice(tokens);
            }
            Input::Pending(row) if row < pending => sources.push(row),
            Input::Pending(row) => return Err(Exception::custom(format!("the last step selected no token {row}"))),
        }
    }
    let uploaded = (!known.is_empty()).then(|| Array::from_slice(&known, &[dim(known.len())]));
    let all = join(selected.cloned().into_iter().chain(uploaded).collect(), 0)?;
    pick(all, picker(sources, pending + known.len()).as_ref())
}
