//! Names for the contents of images.
//!
//! The scheduler and prompt lookup get an image's key in place of each of its tokens, so they tell images apart with no
//! code of their own. Keys are counted out, not hashed, so that no two images can be made to share one.

use std::collections::BTreeMap;

use russet_scheduler::Partition;

pub(crate) type Key = u32;

/// Set in every key, and in no token.
const IMAGE_BIT: u32 = 1 << 31;
/// With more images than this, all are forgotten. Each then gets a new key, and misses the caches once.
const MOST_KEYS: usize = 1 << 16;

pub(crate) fn is_image(token: u32) -> bool {
    token & IMAGE_BIT != 0
}

#[derive(Debug, Default)]
pub(crate) struct Keys {
    by_digest: BTreeMap<([u8; 32], Partition), Key>,
    issued: u32,
}

impl Keys {
    /// Whether any partition has the image.
    pub(crate) fn contains(&self, digest: &[u8; 32]) -> bool {
        self.by_digest.range((*digest, Partition::MIN)..=(*digest, Partition::MAX)).next().is_some()
    }

    pub(super) fn key(&mut self, digest: [u8; 32], partition: Partition) -> Key {
        if self.by_digest.len() == MOST_KEYS {
            self.by_digest.clear();
        }
        *self.by_digest.entry((digest, partition)).or_insert_with(|| {
            self.issued = self.issued.wrapping_add(1);
            IMAGE_BIT | self.issued
        })
    }
}
