//! What an engine is given, what it can do, and what it has done.

use std::num::NonZeroUsize;

use russet_checkpoint::{Checkpoint, Draft, Vision};
use russet_model::vision::Planner;

use crate::{DraftCounts, Drafter, Speculation};

/// What an engine loads.
#[derive(Debug)]
pub struct Models {
    /// The model that answers.
    pub checkpoint: Checkpoint,
    /// A head, or a smaller model with the same tokenizer, to draft for it.
    pub draft: Option<Draft>,
}

impl From<Checkpoint> for Models {
    fn from(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, draft: None }
    }
}

/// The limits of an engine.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The most sequences that run at once.
    pub max_sequences: NonZeroUsize,
    /// The most requests that are accepted beyond `max_sequences`.
    pub max_queued: usize,
    /// The most tokens in a step. It never limits a prompt. By default the backend's own choice.
    pub step_tokens: Option<NonZeroUsize>,
    /// The same for prompts with images, if it is to differ. An error for a model that takes none.
    pub image_step_tokens: Option<NonZeroUsize>,
    /// The memory of all sequences, running or cached, of a draft model's, and of images. By default half of what is
    /// free once the models have loaded.
    pub cache_bytes: Option<NonZeroUsize>,
    /// Whether requests reuse what others computed.
    pub prefix_cache: bool,
    /// Which drafters run.
    pub speculation: Speculation,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            max_sequences: const { NonZeroUsize::new(64).unwrap() },
            max_queued: 1024,
            step_tokens: None,
            image_step_tokens: None,
            cache_bytes: None,
            prefix_cache: true,
            speculation: Speculation::default(),
        }
    }
}

/// What a loaded model and its backend can do.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// The backend and its device or instruction set, for people to read.
    pub backend: String,
    /// Token ids are below this.
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context_length: usize,
    /// The bound on a prompt's length plus `max_tokens`: `context_length`, or less if no more fits in `cache_bytes`.
    pub max_sequence_tokens: usize,
    /// The most requests that the engine holds at once, running or waiting; so also the most in one submission.
    pub max_requests: usize,
    /// The memory budget of all sequences and images.
    pub cache_bytes: usize,
    /// The most tokens in a step.
    pub step_tokens: usize,
    /// Whether a prefix of any length can be reused, so that [`Request::resume_points`](crate::Request) are not needed.
    pub resumes_anywhere: bool,
    /// The drafters in use.
    pub drafters: Vec<Drafter>,
    /// The most drafts for one sequence in one step.
    pub max_drafts: usize,
    /// How the model sees images, if it does.
    pub vision: Option<Vision>,
    /// The most tokens of prompts with images in a step.
    pub image_step_tokens: usize,
    /// The part of `cache_bytes` that is for images.
    pub image_bytes: usize,
    pub(crate) planner: Option<Planner>,
}

/// Totals since the engine started, and its present load. They are up to date with every event that has been sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Steps submitted to the backend.
    pub steps: u64,
    /// Steps submitted before the previous one was collected.
    pub steps_ahead: u64,
    /// Steps that returned an error or panicked.
    pub failed_steps: u64,
    /// Tokens run through the model, drafts and recomputed ones included.
    pub computed_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// The prompt tokens of the requests that have started to run.
    pub prompt_tokens: u64,
    /// Requests that took part of their prompt from the prefix cache.
    pub cache_hits: u64,
    /// The prompt tokens that they took.
    pub cached_tokens: u64,
    /// Times that a running sequence gave up its memory.
    pub preemptions: u64,
    /// Times that a sequence was paused because its reader had fallen behind.
    pub pauses: u64,
    /// The tokens that grammars forced, as drafts.
    pub grammar: DraftCounts,
    /// The drafts of prompt lookup.
    pub lookup: DraftCounts,
    /// The drafts of the MTP head.
    pub mtp: DraftCounts,
    /// The drafts of the draft model.
    pub draft_model: DraftCounts,
    /// Steps that ran only the MTP head. They are not among `steps`.
    pub tentative_steps: u64,
    /// Steps of the draft model. They are not among `steps`.
    pub draft_model_steps: u64,
    /// Images that were encoded.
    pub encoded_images: u64,
    /// The pieces of work that encoding took.
    pub image_pieces: u64,
    /// Images whose rows were still there from an earlier encoding.
    pub image_hits: u64,
    /// Sequences that are running.
    pub running: usize,
    /// Sequences that are waiting to run.
    pub waiting: usize,
    /// Sequences that wait for their readers. They hold no slot, no memory of the cache and no place in the queue.
    pub paused: usize,
    /// An estimate of the part of `used_bytes` that running sequences hold.
    pub running_bytes: usize,
    /// The memory of running and cached sequences, and of images.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been between steps.
    pub peak_bytes: usize,
}
