//! Dividing the memory between the model's sequences, a draft model's, and images.

use std::num::NonZeroUsize;

use russet_kernels::{Profile, Store};

use crate::{EngineOptions, StartError, memory};

/// With a model that takes images, they get one part in this many. Text borrows it while none is to be encoded.
pub(crate) const IMAGE_RATIO: usize = 4;

pub(crate) struct Budget {
    pub(crate) total: usize,
    /// The part for the model's sequences.
    pub(crate) sequences: usize,
    /// The part for encoding images and keeping their rows.
    pub(crate) images: usize,
    /// The most tokens that always fit.
    pub(crate) longest_sequence: usize,
}

impl Budget {
    /// Gives `store` and a draft model's `sibling` their budgets, in which they hold about as many tokens.
    pub(crate) fn divide<S: Store>(
        options: &EngineOptions,
        profile: &Profile,
        context_length: usize,
        store: &mut S,
        sibling: Option<&mut S>,
        takes_images: bool,
    ) -> Result<Self, StartError> {
        let total = total_bytes(options, profile);
        let images = if takes_images { total / IMAGE_RATIO } else { 0 };
        let bytes_for = |tokens| store.bytes_for(tokens) + sibling.as_ref().map_or(0, |store| store.bytes_for(tokens));
        let longest_sequence = longest_sequence(|tokens| bytes_for(tokens) <= total - images, context_length);
        if longest_sequence == 0 {
            let least =
                (bytes_for(1) + if takes_images { bytes_for(1) / (IMAGE_RATIO - 1) } else { 0 }).div_ceil(1 << 20);
            let problem =
                format!("a cache of {total} bytes holds no token; --cache-memory-mb must be at least {least}");
            return Err(StartError(problem));
        }
        let (own, both) = (store.bytes_for(longest_sequence) as u128, bytes_for(longest_sequence) as u128);
        let own_bytes = ((total - images) as u128 * own / both) as usize;
        store.set_budget(own_bytes);
        sibling.into_iter().for_each(|store| store.set_budget(total - images - own_bytes));
        Ok(Self { total, sequences: own_bytes, images, longest_sequence })
    }
}

fn total_bytes(options: &EngineOptions, profile: &Profile) -> usize {
    let free_bytes = memory::free_bytes(profile);
    let cache_bytes = options.cache_bytes.map_or(free_bytes / 2, NonZeroUsize::get);
    if cache_bytes > free_bytes {
        tracing::warn!(cache_bytes, free_bytes, "the cache may outgrow the free memory; lower --cache-memory-mb");
    }
    cache_bytes
}

/// The most tokens, up to `context_length`, that fit.
fn longest_sequence(fits: impl Fn(usize) -> bool, context_length: usize) -> usize {
    let bits = (0..=context_length.ilog2()).rev().map(|bit| 1 << bit);
    bits.fold(
        0,
        |longest, bit| if longest | bit <= context_length && fits(longest | bit) { longest | bit } else { longest },
    )
}
