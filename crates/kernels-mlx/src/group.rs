//! The spans of a step that use one buffer, and so run in one call.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use crate::buffer::Buffer;
use crate::delta::Schedule;
use crate::grid::{Grid, Lane};
use crate::history::Lookback;
use crate::layout::Layout;
use crate::ops::Result;
use crate::sight::{Sight, View};
use crate::store::Marks;

/// One span.
pub(crate) struct Member {
    pub slot: usize,
    /// Counted from the group's first.
    pub rows: Range<usize>,
    pub start: usize,
    pub drafts: usize,
    /// Its state's, before the step.
    pub marks: Marks,
    /// The row of the previous step that it follows, if that was tentative.
    pub follows: Option<usize>,
}

impl Member {
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }
}

/// Short spans in any of a buffer's slots, or one long span in a buffer of its own.
pub(crate) struct Group {
    pub buffer: Rc<Buffer>,
    /// Counted from the step's first.
    pub rows: Range<usize>,
    /// In the order of their slots.
    pub members: Vec<Member>,
    pub is_long: bool,
    /// The rows of a full ring.
    pub ring: usize,
    /// A lane for each slot.
    pub grid: Grid,
    /// By the sight and the number of query heads.
    pub views: Memo<(Sight, usize), View>,
    /// By how far back they look.
    pub lookbacks: Memo<usize, Lookback>,
    pub schedule: OnceCell<Schedule>,
}

impl Group {
    pub fn new(buffer: Rc<Buffer>, first: usize, members: Vec<Member>, layout: &Layout) -> Self {
        let mut lanes = vec![Lane::default(); buffer.slots];
        for member in &members {
            lanes[member.slot] = Lane { first: member.rows.start, rows: member.rows.len() };
        }
        let (grid, rows) = (Grid::new(lanes), members.last().map_or(0, |member| member.rows.end));
        let (is_long, ring) = (grid.depth > layout.short_span(), layout.ring());
        assert!(!is_long || buffer.slots == 1);
        let (views, lookbacks, schedule) = Default::default();
        Self { buffer, rows: first..first + rows, members, is_long, ring, grid, views, lookbacks, schedule }
    }

    /// The span of each slot.
    pub fn by_slot(&self) -> impl Iterator<Item = Option<&Member>> {
        let mut members = self.members.iter().peekable();
        (0..self.buffer.slots).map(move |slot| members.next_if(|member| member.slot == slot))
    }

    /// Whether recurrent layers log what the last lanes add to their states, and add it only in the next step.
    pub fn logs(&self) -> bool {
        self.members.iter().any(|member| member.drafts > 0)
    }

    /// The marks of a member's state after the step.
    pub fn marks_after(&self, member: &Member) -> Marks {
        let end = member.end();
        let settled = if self.logs() && !self.is_long { member.start } else { end - member.drafts };
        Marks { settled, written: end, furthest: member.marks.furthest.max(end) }
    }
}

/// What the first layer of a kind works out in a step, for the others.
pub(crate) struct Memo<K, V>(RefCell<Vec<(K, Rc<V>)>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: PartialEq, V> Memo<K, V> {
    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Rc<V>> {
        if let Some((_, value)) = self.0.borrow().iter().find(|(known, _)| *known == key) {
            return Ok(value.clone());
        }
        let value = Rc::new(make()?);
        self.0.borrow_mut().push((key, value.clone()));
        Ok(value)
    }
}
