//! Runs the passes of a layer on the threads.

use std::ops::Range;

use super::attend::{Attend, Merge};
use super::context::{Context, Grid};
use super::page::Page;
use super::plan::SEGMENT;
use super::prepare::Prepare;
use crate::device::{Device, chunk};

/// Rows in a task that handles each row by itself.
const ROWS_PER_TASK: usize = 16;
/// Up to this many tasks, waiting for the threads after each pass costs more than an uneven division of key heads.
const FEW_TASKS: usize = 2;

/// The `unsafe` functions need the context's buffers to be large enough for its plan, and used by nothing else. Within a
/// pass, each task writes only its own heads' positions, slots or rows.
impl Context<'_> {
    fn grid(&self, device: &Device, items: usize) -> Grid {
        Grid { items, kv_heads: self.layout.kv_heads, parts: device.parts(self.plan.tokens.len()).min(items) }
    }

    fn by_rows(&self, device: &Device) -> (usize, impl Fn(usize) -> (usize, Range<usize>) + Sync + use<>) {
        let rows = self.plan.tokens.len();
        let grid = self.grid(device, rows.div_ceil(ROWS_PER_TASK));
        (grid.tasks(), move |task| (grid.locate(task).0, chunk(grid.locate(task).1, ROWS_PER_TASK, rows)))
    }

    fn first_page(&self, (kv_head, task): (usize, usize)) -> Page {
        let task = &self.plan.tasks[task];
        let first = self.plan.tokens[self.plan.queries[task.queries.start].row].sees.start;
        self.page_at(task, kv_head, first.max(task.segments.start * SEGMENT))
    }

    fn attend_task(&self, grid: Grid, index: usize) -> Attend<'_> {
        let (kv_head, task) = grid.locate(index);
        let then = self.first_page(grid.locate((index + 1).min(grid.tasks() - 1)));
        Attend { context: self, kv_head, task: &self.plan.tasks[task], then }
    }

    pub unsafe fn prepare(&self, device: &Device) {
        let (tasks, place) = self.by_rows(device);
        unsafe { device.run(tasks, move |task| Prepare { context: self, kv_head: place(task).0, rows: place(task).1 }) }
    }

    pub unsafe fn attend(&self, device: &Device) {
        let mut grid = self.grid(device, self.plan.tasks.len());
        if self.plan.has_only_short_spans() {
            // No page is read many times, so take a segment's heads together: they lie side by side in its blocks.
            grid.parts = grid.items;
        }
        unsafe { device.run(grid.tasks(), move |index| self.attend_task(grid, index)) };
        if self.plan.slots > self.plan.tokens.len() {
            let (tasks, place) = self.by_rows(device);
            unsafe {
                device.run(tasks, move |task| Merge { context: self, kv_head: place(task).0, rows: place(task).1 })
            }
        }
    }

    pub unsafe fn prepare_and_attend(&self, device: &Device) {
        let (tasks, rows) = (self.plan.tasks.len(), 0..self.plan.tokens.len());
        if tasks > FEW_TASKS || self.plan.tasks.iter().any(|task| task.segments.len() > 1) {
            unsafe { self.prepare(device) };
            return unsafe { self.attend(device) };
        }
        let (processor, grid) = (device.processor, self.grid(device, tasks));
        device.pool.run(grid.kv_heads, move |kv_head| unsafe {
            self.first_page((kv_head, 0)).prefetch_keys();
            processor.run(Prepare { context: self, kv_head, rows: rows.clone() });
            (0..tasks).for_each(|task| processor.run(self.attend_task(grid, kv_head * tasks + task)));
            processor.run(Merge { context: self, kv_head, rows: rows.clone() });
        });
    }
}
