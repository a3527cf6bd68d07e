//! Russet's one async API: validate, admit, stream events.
//!
//! [`Service::start`] loads a model. [`Service::generate`] refuses a [`Request`] by name or admits it, and returns a
//! [`Generation`]: a stream of [`Event`]s that [`Generation::complete`] collects into an unstreamed reply. Nothing here
//! knows a wire format. `examples/chat.rs` is a whole program.
//!
//! For a server, there are also [`Service::metrics`], a [`RequestLog`] for each request, and [`Service::drain`].

#![forbid(unsafe_code)]

mod admission;
mod budget;
mod choice;
mod completion;
mod deadline;
mod delivery;
mod error;
mod event;
mod generation;
mod grammar;
mod images;
mod info;
mod intake;
pub mod limits;
mod metrics;
mod pace;
mod params;
mod pool;
mod reply;
mod request;
mod request_log;
mod score;
mod service;
mod shutdown;
mod size;
mod start;
mod text;
mod timeline;
mod validate;

pub use completion::{Choice, Completion};
pub use delivery::Delivery;
pub use error::{Error, ErrorKind, Field};
pub use event::{Candidate, Event, EventKind, Finish, FinishReason, Logprobs, Passage, Progress, Token, Usage};
pub use generation::Generation;
pub use info::ModelInfo;
pub use intake::{Claim, Refusal};
pub use pool::offload_if;
pub use request::{Params, Prompt, Request, ScoreRequest, ToolChoice};
pub use request_log::RequestLog;
pub use russet_chat::{Content, Conversation, Effort, ImageSource, Message, Part, Role, Tool, ToolCall};
pub use russet_engine::Counters;
pub use russet_grammar::Constraint;
pub use score::{Scores, Scoring};
pub use service::Service;
pub use start::{StartError, cpu_options};
