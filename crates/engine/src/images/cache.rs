//! Encoded images, by content.

use std::sync::Arc;

use super::Key;

/// The most images that are kept, however small they are.
const MOST_ENTRIES: usize = 256;

/// An entry stays while a request holds its rows.
#[derive(Default)]
pub(super) struct RowCache {
    /// The least recently used first.
    entries: Vec<(Key, Arc<Vec<f32>>)>,
    bytes: usize,
}

impl RowCache {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&mut self, key: Key) -> Option<Arc<Vec<f32>>> {
        let index = self.entries.iter().position(|entry| entry.0 == key)?;
        self.entries[index..].rotate_left(1);
        self.entries.last().map(|(_, rows)| Arc::clone(rows))
    }

    pub fn insert(&mut self, key: Key, rows: Vec<f32>) {
        self.bytes += size_of_val(&rows[..]);
        self.entries.push((key, Arc::new(rows)));
    }

    /// Evicts until at most `bytes` are in use, and returns whether that was possible.
    pub fn shrink_to(&mut self, bytes: usize) -> bool {
        while (self.bytes > bytes || self.entries.len() >= MOST_ENTRIES)
            && let Some(index) = self.entries.iter().position(|(_, rows)| Arc::strong_count(rows) == 1)
        {
            self.bytes -= size_of_val(&self.entries.remove(index).1[..]);
        }
        self.bytes <= bytes
    }
}
