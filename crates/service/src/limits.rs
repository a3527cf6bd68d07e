//! Every limit on a request. The model's context and the cache's size limit a prompt's tokens.
//!
//! `docs/limits.md` states the same for users.

use std::time::Duration;

pub use russet_chat::image::{MAX_BYTES as IMAGE_BYTES, MAX_PIXELS as IMAGE_PIXELS, MAX_SIDE as IMAGE_SIDE};
pub use russet_grammar::MAX_BYTES as GRAMMAR_BYTES;

/// Bytes in an HTTP body or a gRPC message, and in the files behind its image URLs.
pub const fn request_bytes(model_takes_images: bool) -> usize {
    if model_takes_images { 128 << 20 } else { 32 << 20 }
}

/// The bytes a second at which a request must arrive.
pub const UPLOAD_RATE: usize = 16 << 10;

/// How far a request may fall behind [`UPLOAD_RATE`], and so its longest pause.
pub const UPLOAD_DELAY: Duration = Duration::from_secs(30);

/// Levels of lists and objects in a JSON text.
pub const NESTING: usize = 100;

/// Entries of lists and objects in one request, other than the token ids of its prompts and labels. Those of a schema
/// that is sent as a string count too.
pub const VALUES: usize = 256 << 10;

/// Bytes that all requests hold from their arrival to their admission: their text, and an estimate of its parse. A
/// request that would exceed it is told to try again.
pub const INTAKE_BYTES: usize = 512 << 20;

/// Prompts in one request, or items to score.
pub const PROMPTS: usize = 1024;

/// Choices for one prompt.
pub const CHOICES_PER_PROMPT: usize = 128;

/// Choices in one request, over all its prompts.
pub const CHOICES: usize = 1024;

/// Messages in one request.
pub const MESSAGES: usize = 16_384;

/// Tools in one conversation.
pub const TOOLS: usize = 1024;

/// Bytes in a tool's name.
pub const TOOL_NAME_BYTES: usize = russet_chat::Tool::MAX_NAME_BYTES;

/// Bytes of text in one request, over all its prompts.
pub const TEXT_BYTES: usize = 16 << 20;

/// Bytes of text in one prompt: 16 for each token of the context, and at least 1 MiB. More is refused before it is
/// tokenized, which for one unbroken word takes forty times its size in memory.
pub fn prompt_bytes(context_length: usize) -> usize {
    context_length.saturating_mul(16).max(1 << 20)
}

/// Token ids in one request, over all its prompts, or to detokenize.
pub const TOKENS: usize = 4 << 20;

/// Stop strings for one prompt.
pub const STOP_STRINGS: usize = 64;

/// Bytes in one stop string.
pub const STOP_STRING_BYTES: usize = 1024;

/// Alternatives at one position.
pub const ALTERNATIVES: usize = 128;

/// Entries in a list of token ids: stop tokens, allowed tokens, biases, labels, or ids whose logprobs are wanted.
pub const TOKEN_LIST: usize = 4096;

/// Logprobs and echoed tokens in one reply: positions times the values at each, over all choices.
pub const LOGPROBS: usize = 8 << 20;

/// Logprobs and token ids in the replies of all requests, from admission until they are sent. A request that would
/// exceed it is told to try again.
pub const REPLY_VALUES: usize = 2 * LOGPROBS;

/// How many of one reply's values do not count towards [`REPLY_VALUES`].
pub const FREE_REPLY_VALUES: usize = 128 << 10;

/// The tokens for which a choice without a token limit counts towards [`REPLY_VALUES`].
pub const OPEN_ENDED_TOKENS: usize = 1024;

/// How long a reply that counts towards [`REPLY_VALUES`] waits for its client to read on.
pub const UNREAD_TIME: Duration = Duration::from_secs(600);

/// Images in one request, over all its prompts.
pub const IMAGES: usize = 1024;

/// Bytes in the http(s) URL of an image.
pub const URL_BYTES: usize = 8 << 10;

/// Redirects that are followed for one image.
pub const REDIRECTS: usize = 5;

/// The time to download all the images of one request.
pub const FETCH_TIME: Duration = Duration::from_secs(30);

/// Bytes that the images of all admitted requests hold: resized pixels, or the file of one that was seen before. A
/// request that would exceed it is told to try again.
pub const HELD_IMAGE_BYTES: usize = 2 << 30;

/// How long a client that finds the server full is told to wait, at least.
pub const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Characters in a cache salt.
pub const CACHE_SALT_CHARS: usize = 1024;

/// Bytes of a client's request id. A longer one is cut.
pub const ID_BYTES: usize = 256;
