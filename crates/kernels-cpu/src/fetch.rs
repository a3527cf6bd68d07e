//! Bringing a job's memory into a thread's cache before the job needs it.

use std::ops::Range;

use crate::simd::prefetch;

const LINE: usize = 64;

#[inline(always)]
pub(crate) fn fetch(addresses: Range<usize>) {
    addresses.step_by(LINE).for_each(|line| prefetch(std::ptr::without_provenance(line)));
}

/// Memory that a coming job will read, in equal tasks.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Stream {
    pub address: usize,
    pub tasks: u32,
    pub task_bytes: u32,
}

/// Fetches the start of a thread's share of a [`Stream`] while the thread waits, so that memory is never idle.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fetcher {
    pub stream: Stream,
    next: usize,
    end: usize,
}

impl Fetcher {
    /// What a second-level cache can spare.
    const MOST_BYTES: usize = 384 << 10;

    /// `share` holds the tasks of `stream` that this thread will start with.
    pub fn follow(&mut self, stream: Stream, share: Range<usize>) {
        if stream != self.stream {
            let next = stream.address + share.start * stream.task_bytes as usize;
            *self = Self { stream, next, end: next + Self::MOST_BYTES.min(share.len() * stream.task_bytes as usize) };
        }
    }

    pub fn wait_a_moment(&mut self) {
        if self.next >= self.end {
            return std::hint::spin_loop();
        }
        fetch(self.next..self.next + 4 * LINE);
        self.next += 4 * LINE;
    }
}
