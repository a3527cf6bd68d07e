//! Equal blocks of memory, counted by how many states hold each.

use std::ops::Range;

use crate::pages::{HUGE_PAGE, Pages, SLAB, Shared};
use crate::pool::Pool;

/// Touching a page for the first time is slow, most of all in a virtual machine, so this much free memory stays resident
/// even when nothing runs.
const WARM_BYTES: usize = 64 << 20;
/// No more blocks than this are made resident before they are needed.
const WARMED_BLOCKS: usize = 32;

/// Runs `work` on each part of a block that lies in one huge page, so that threads fault different pages.
fn by_pages(pool: &Pool, blocks: &[Shared<u8>], bytes: usize, work: impl Fn(Shared<u8>, Range<usize>) + Sync) {
    let parts = bytes.div_ceil(HUGE_PAGE) + 1;
    pool.run(blocks.len() * parts, |task| {
        let block = blocks[task / parts];
        let edge = |part: usize| (part * HUGE_PAGE).saturating_sub(block.at(0).addr() % HUGE_PAGE).min(bytes);
        work(block, edge(task % parts)..edge(task % parts + 1));
    });
}

#[derive(Default)]
pub(super) struct Slabs {
    /// Fixed before the first block is provided.
    pub block_bytes: usize,
    slabs: Vec<Pages>,
    holders: Vec<u32>,
    resident: Vec<bool>,
    /// Free blocks that are resident, and those that are not.
    warm: Vec<usize>,
    cold: Vec<usize>,
}

impl Slabs {
    fn per_slab(&self) -> usize {
        SLAB.div_ceil(self.block_bytes)
    }

    fn place(&self, block: usize) -> (&Pages, usize) {
        (&self.slabs[block / self.per_slab()], block % self.per_slab() * self.block_bytes)
    }

    pub fn address(&self, block: usize) -> Shared<u8> {
        let (slab, offset) = self.place(block);
        slab.start().offset(offset)
    }

    pub fn used_bytes(&self) -> usize {
        (self.holders.len() - self.warm.len() - self.cold.len()) * self.block_bytes
    }

    pub fn is_shared(&self, block: usize) -> bool {
        self.holders[block] > 1
    }

    /// Maps memory until `count` blocks are free. Returns false if the system refuses.
    pub fn provide(&mut self, count: usize) -> bool {
        while self.warm.len() + self.cold.len() < count {
            let Ok(slab) = Pages::new(self.per_slab() * self.block_bytes) else { return false };
            self.slabs.push(slab);
            let blocks = self.holders.len()..self.holders.len() + self.per_slab();
            self.holders.resize(blocks.end, 0);
            self.resident.resize(blocks.end, false);
            self.cold.splice(0..0, blocks.rev());
        }
        true
    }

    /// A block that holds whatever it held before.
    pub fn take(&mut self) -> usize {
        let block = self.warm.pop().or_else(|| self.cold.pop()).expect("provided beforehand");
        self.holders[block] = 1;
        block
    }

    /// Makes `blocks` resident, on all threads. Kernels would otherwise all wait for one page at a time.
    pub fn touch(&mut self, pool: &Pool, blocks: &[usize]) {
        let new: Vec<_> =
            blocks.iter().filter(|&&block| !self.resident[block]).map(|&block| self.address(block)).collect();
        // SAFETY: nothing has been written to these blocks, and no step is running.
        by_pages(pool, &new, self.block_bytes, |block, part| {
            part.step_by(4096).for_each(|byte| unsafe { block.at(byte).write_volatile(0) });
        });
        blocks.iter().for_each(|&block| self.resident[block] = true);
    }

    /// Makes a few more free blocks resident, unless there are enough or they exceed `room` bytes. Returns whether it did.
    pub fn warm_up(&mut self, pool: &Pool, room: usize) -> bool {
        let wanted = WARM_BYTES.min(room).checked_div(self.block_bytes).unwrap_or(0).min(WARMED_BLOCKS);
        let count = wanted.saturating_sub(self.warm.len()).min(pool.threads());
        if count == 0 || !self.provide(self.warm.len() + count) {
            return false;
        }
        let blocks = self.cold.split_off(self.cold.len() - count);
        self.touch(pool, &blocks);
        self.warm.extend(blocks);
        true
    }

    /// A copy of `original`, or else zeros.
    pub fn take_filled(&mut self, pool: &Pool, original: Option<usize>) -> usize {
        let (block, original) = (self.take(), original.map(|original| self.address(original)));
        // SAFETY: these are parts of two different blocks, and no step is running.
        by_pages(pool, &[self.address(block)], self.block_bytes, |to, part| unsafe {
            match original {
                Some(from) => to.at(part.start).copy_from_nonoverlapping(from.at(part.start), part.len()),
                None => to.at(part.start).write_bytes(0, part.len()),
            }
        });
        self.resident[block] = true;
        block
    }

    pub fn share(&mut self, block: usize) -> usize {
        self.holders[block] += 1;
        block
    }

    pub fn let_go(&mut self, block: usize) {
        self.holders[block] -= 1;
        match (self.holders[block], self.resident[block]) {
            (0, true) => self.warm.push(block),
            (0, false) => self.make_cold(block),
            _ => {}
        }
    }

    /// The free memory that is resident.
    pub fn warm_bytes(&self) -> usize {
        self.warm.len() * self.block_bytes
    }

    /// Gives a free block back to the system, unless few are resident. Returns whether it did.
    pub fn cool_down(&mut self) -> bool {
        let surplus = self.warm_bytes() >= WARM_BYTES + self.block_bytes;
        self.warm.pop_if(|_| surplus).map(|block| self.make_cold(block)).is_some()
    }

    /// A block that was never touched may still be resident, through a neighbour's huge page.
    fn make_cold(&mut self, block: usize) {
        let (slab, offset) = self.place(block);
        slab.discard(offset, self.block_bytes);
        self.resident[block] = false;
        self.cold.push(block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_blocks_stay_resident_until_they_are_cooled() {
        let mut slabs = Slabs { block_bytes: WARM_BYTES / 4, ..Slabs::default() };
        assert!(slabs.provide(6));
        let blocks: Vec<_> = (0..6).map(|_| slabs.take()).collect();
        for &block in &blocks {
            slabs.resident[block] = true;
            slabs.let_go(block);
        }
        assert_eq!((slabs.used_bytes(), slabs.warm_bytes()), (0, 6 * slabs.block_bytes));
        assert_eq!([(); 3].map(|()| slabs.cool_down()), [true, true, false]);
        assert_eq!((slabs.used_bytes(), slabs.warm_bytes()), (0, WARM_BYTES));
    }
}
