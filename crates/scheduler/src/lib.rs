//! Token and memory budgets, preemption and the prefix cache.
//!
//! There are no phases. A sequence has tokens that are known and tokens that are computed, and each [`Step`] spends a
//! budget on closing the gaps. Memory is a handle into a [`Store`]. Nothing here touches a tensor, a thread or a clock.
//!
//! `cargo run -p russet-scheduler --example schedule` prints the steps of a few requests.

#![forbid(unsafe_code)]

mod admission;
mod cache;
mod drafts;
mod images;
mod pauses;
mod points;
mod scheduler;
mod sequence;
mod step;
mod store;
mod trie;

pub use scheduler::{Limits, Scheduler};
pub use sequence::{Partition, Request, SequenceId};
pub use step::{Input, Span, Step};
pub use store::Store;
