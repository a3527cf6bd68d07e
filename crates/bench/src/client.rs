//! What the load generator needs of a protocol.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use russet_service::{ImageSource, Prompt};
use serde_json::Value;

use crate::picture;
use crate::workload::TEMPERATURE;

/// The longest that one request may take.
pub const TIMEOUT: Duration = Duration::from_secs(900);

/// One client's way to a server. Calls block.
pub trait Client {
    /// Streams a completion to its end.
    fn complete(&mut self, request: &Completion<'_>) -> Result<Reply>;

    /// Scores labels after the query joined with each item.
    fn score(&mut self, query: &str, items: &[String]) -> Result<Reply>;
}

/// A request for exactly `tokens` tokens.
#[derive(Clone, Copy, Default)]
pub struct Completion<'a> {
    pub prompt: &'a str,
    /// Whether the prompt is a user's message, for the model's chat template.
    pub chat: bool,
    /// A JPEG file that the message starts with.
    pub picture: Option<&'a [u8]>,
    pub tokens: usize,
    pub seed: u32,
    pub prompt_logprobs: bool,
    /// The JSON Schema that the reply must follow.
    pub schema: Option<&'a Value>,
}

impl Completion<'_> {
    /// Chats are greedy, as requests for an edit or a fact usually are.
    pub fn temperature(&self) -> f64 {
        if self.chat { 0.0 } else { TEMPERATURE }
    }

    pub fn prompt(&self) -> Prompt {
        let picture = self.picture.map(|file| ImageSource::File(file.into()));
        if self.chat { picture::question(picture, self.prompt.into()) } else { Prompt::Text(self.prompt.into()) }
    }
}

/// Any two token ids serve as labels.
pub const LABELS: [u32; 2] = [100, 101];

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub text: String,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// Seconds until the first text.
    pub first: f64,
    /// Seconds until the end.
    pub total: f64,
    /// For an edit, the share of its words that are copied from the prompt.
    pub copied: Option<f64>,
}

impl Reply {
    /// The reply to a scoring request that began at `start`.
    pub fn scored(start: Instant, items: usize, scores: usize, prompt_tokens: usize) -> Result<Self> {
        ensure!(scores == items, "sent {items} items, but the server scored {scores}");
        let total = start.elapsed().as_secs_f64();
        Ok(Self { prompt_tokens, first: total, total, ..Self::default() })
    }
}

/// A reply while it streams in.
pub struct Stream {
    start: Instant,
    first: Option<f64>,
    text: String,
    /// Prompt and output tokens, as the server counts them.
    pub usage: Option<(usize, usize)>,
    /// How many tokens came with logprobs.
    pub logprobs: usize,
}

impl Stream {
    pub fn start() -> Self {
        Self { start: Instant::now(), first: None, text: String::new(), usage: None, logprobs: 0 }
    }

    pub fn push(&mut self, text: &str) {
        if self.first.is_none() && !text.is_empty() {
            self.first = Some(self.start.elapsed().as_secs_f64());
        }
        self.text.push_str(text);
    }

    /// Fails if the server did less than was asked, which would make it look fast.
    pub fn finish(self, request: &Completion<'_>) -> Result<Reply> {
        let total = self.start.elapsed().as_secs_f64();
        let (prompt_tokens, output_tokens) = self.usage.context("the stream ended without a usage count")?;
        ensure!(
            output_tokens == request.tokens,
            "asked for {} tokens with `ignore_eos`, but the server generated {output_tokens}",
            request.tokens
        );
        ensure!(
            !request.prompt_logprobs || self.logprobs >= prompt_tokens,
            "asked for the logprobs of {prompt_tokens} prompt tokens, but the server sent {}",
            self.logprobs
        );
        let first = self.first.unwrap_or(total);
        Ok(Reply { text: self.text, prompt_tokens, output_tokens, first, total, copied: None })
    }
}
