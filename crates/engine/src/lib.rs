//! The thread that owns the model: schedule, forward, sample, emit.
//!
//! [`Engine::spawn`] loads a model and returns a handle. [`Engine::submit`] takes [`Request`]s, which are made of token
//! ids, and returns their [`Events`]. Nothing here knows about text.

#![forbid(unsafe_code)]

mod budget;
mod device;
mod event;
mod events;
mod guide;
mod handle;
mod images;
mod job;
mod load;
mod memory;
mod outbox;
mod request;
mod runner;
mod speculation;
mod status;
mod worker;

pub use event::{Event, FinishReason, ImageProgress};
pub use events::Events;
pub use guide::Reasoning;
pub use handle::{Engine, StartError, SubmitError};
pub use images::RequestImage;
pub use memory::host_memory_bytes;
pub use request::{PromptLogprobParams, Request};
pub use russet_sampling::{
    Alternatives, Grammar, InvalidParam, Logprob, LogprobParams, SamplingParams, TokenLogprobs, check_tokens,
};
pub use speculation::{DraftCounts, Drafter, MAX_DRAFTS, Mtp, Speculation};
pub use status::{Capabilities, Counters, EngineOptions, Models};
