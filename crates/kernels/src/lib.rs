//! The [`Backend`] trait and the [`Batch`] it runs.
//!
//! A model is a sequence of calls on a backend. The backend owns every array, and the memory of every sequence.

#![forbid(unsafe_code)]

mod backend;
mod batch;
mod encoder;
mod layers;
mod store;

pub use backend::{Backend, NO_TOKEN, Output, Profile};
pub use batch::{Batch, Coordinates, ImageRows, Input, Selection, Span};
pub use encoder::{Encoder, Gelu};
pub use layers::{AttentionSpec, DeltaSpec, ExpertsSpec, Gating, MlpSpec, NormSpec, Rope};
pub use store::{StateId, StepLimits, Store};

/// A failure inside a backend.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of a backend operation.
pub type Result<T> = std::result::Result<T, Error>;
