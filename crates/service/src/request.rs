//! What a client asks for, in no protocol's spelling.
//!
//! Numbers are as wide as any protocol's, and nothing here has been checked: a frontend copies what it received, and
//! the service validates it.

use std::time::Duration;

use russet_chat::{Conversation, ImageSource};

use crate::{Constraint, Field};

/// What the model continues.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// Text with no template. Spellings of special tokens become those tokens.
    Text(String),
    /// Token ids.
    Tokens(Vec<u32>),
    /// Messages for the model's chat template. Spellings of special tokens in them stay text.
    Chat(Conversation),
    /// Text or token ids that hold the model's placeholder once for each of these images.
    WithImages(Box<Prompt>, Vec<ImageSource>),
}

impl Prompt {
    /// This prompt with `images` beside it, if there are any.
    #[must_use]
    pub fn with_images(self, images: Vec<ImageSource>) -> Self {
        if images.is_empty() { self } else { Self::WithImages(Box::new(self), images) }
    }

    /// The reverse of [`with_images`](Self::with_images).
    pub(crate) fn split(self) -> (Self, Vec<ImageSource>) {
        match self {
            Self::WithImages(prompt, images) => (*prompt, images),
            prompt => (prompt, Vec::new()),
        }
    }

    /// Its images in order, be they in its messages or beside it.
    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageSource> {
        let (messages, beside) = match self {
            Self::Chat(conversation) => (&conversation.messages[..], &[][..]),
            Self::WithImages(_, images) => (&[][..], &images[..]),
            Self::Text(_) | Self::Tokens(_) => Default::default(),
        };
        messages.iter().flat_map(|message| message.content.images()).chain(beside)
    }

    /// The field that a refusal of this prompt names.
    pub(crate) fn field(&self) -> Field {
        if matches!(self, Self::Chat(_)) { Field::Messages } else { Field::Prompt }
    }

    /// The field that a refusal of one of its images names.
    pub(crate) fn image_field(&self) -> Field {
        if matches!(self, Self::Chat(_)) { Field::Messages } else { Field::Images }
    }
}

/// How to continue a prompt and what to report. `None` takes the model's or the server's default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Params {
    /// Choices for each prompt.
    pub n: Option<i64>,
    /// The most tokens to generate, clamped to the room that the prompt leaves. Zero only reads the prompt.
    pub max_tokens: Option<i64>,
    /// End tokens and stop strings do not end the output before it has this many tokens.
    pub min_tokens: Option<i64>,

    /// Zero is greedy.
    pub temperature: Option<f64>,
    /// Both 0 and -1 turn it off.
    pub top_k: Option<i64>,
    /// In [0, 1]; zero is greedy.
    pub top_p: Option<f64>,
    /// In [0, 1].
    pub min_p: Option<f64>,
    /// In [-2, 2].
    pub frequency_penalty: Option<f64>,
    /// In [-2, 2].
    pub presence_penalty: Option<f64>,
    /// Positive; 1 turns it off.
    pub repetition_penalty: Option<f64>,
    /// Token ids, each with a bias in [-100, 100].
    pub logit_bias: Vec<(u32, f64)>,
    /// When present, the only tokens that may be generated.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Equal seeds repeat. Cast a signed seed with `as`.
    pub seed: Option<u64>,

    /// The output ends where one of these strings first appears in the answer.
    pub stop: Vec<String>,
    /// Tokens that end the output, besides the model's end tokens.
    pub stop_token_ids: Vec<u32>,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
    /// Whether the text keeps the string or token that stopped it.
    pub include_stop: bool,

    /// What the answer must match. In a chat it leaves reasoning and tool calls alone.
    pub constraint: Option<Constraint>,
    /// Whether the model may, or must, call the conversation's tools.
    pub tool_choice: ToolChoice,
    /// Whether a reply may hold several calls. True by default.
    pub parallel_tool_calls: Option<bool>,
    /// The model's reasoning is ended for it after this many tokens.
    pub thinking_budget: Option<i64>,

    /// Whether the text leaves out special tokens. True by default.
    pub skip_special_tokens: Option<bool>,
    /// Whether the tokenizer adds its start token and the like. By default true for text and false for chat.
    pub add_special_tokens: Option<bool>,

    /// Reports the logprob of each generated token, with this many alternatives.
    pub logprobs: Option<i64>,
    /// Reports the logprob of each prompt token, with this many alternatives.
    pub prompt_logprobs: Option<i64>,
    /// The first prompt token that is reported, always without a logprob. Tokens before it may come from the cache.
    pub prompt_logprobs_start: Option<i64>,
    /// Also reports these ids wherever logprobs are reported. Needs `logprobs` or `prompt_logprobs`.
    pub logprob_token_ids: Vec<u32>,
    /// Whether to report the prompt's text and tokens before the output.
    pub echo: bool,
    /// Whether to report prefill progress.
    pub progress: bool,
    /// Whether the caller's reply will hold the prompt's ids for each choice. They then count as echoed tokens do.
    pub repeats_prompt_ids: bool,

    /// Requests share cached work only with those of the same salt, so that none can tell what another has sent.
    pub cache_salt: Option<String>,
}

/// Whether the model calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// As it sees fit.
    #[default]
    Auto,
    /// It is told of them, but what it writes is text.
    None,
    /// At least one call.
    Required,
    /// One call to this tool.
    Named(String),
}

/// Prompts to continue. They are admitted together or not at all.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// At least one prompt.
    pub prompts: Vec<Prompt>,
    /// One entry for all prompts, or one for each.
    pub params: Vec<Params>,
    /// The client's own time limit; the server's applies too.
    pub timeout: Option<Duration>,
    /// The client's name for the request, in place of a random [id](crate::Generation::id).
    pub id: Option<String>,
}

impl Request {
    /// One prompt.
    pub fn new(prompt: Prompt, params: Params) -> Self {
        Self::batch(vec![prompt], params)
    }

    /// Several prompts with the same parameters.
    pub fn batch(prompts: Vec<Prompt>, params: Params) -> Self {
        Self { prompts, params: vec![params], timeout: None, id: None }
    }
}

/// Asks how likely each label is to follow the query joined with each item.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScoreRequest {
    /// Text or token ids, with or without images. `None` is empty.
    pub query: Option<Prompt>,
    /// Of the query's kind. Text is joined with the query before it is tokenized.
    pub items: Vec<Prompt>,
    /// One list of distinct token ids for all items, or one for each.
    pub label_token_ids: Vec<Vec<u32>>,
    /// Whether each item comes before the query.
    pub item_first: bool,
    /// Whether an item's scores are normalised over its labels.
    pub apply_softmax: bool,
    /// Divides the logprobs before they are normalised. Any value but 1 needs `apply_softmax`.
    pub temperature: Option<f64>,
    /// As [`Params::cache_salt`].
    pub cache_salt: Option<String>,
    /// The client's own time limit; the server's applies too.
    pub timeout: Option<Duration>,
}
