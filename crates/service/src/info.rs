//! What is being served.

/// What is being served, and what it can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelInfo {
    /// The name that replies carry.
    pub name: String,
    /// The hub id or folder that the model came from.
    pub source: String,
    /// The backend and its device or instruction set, for people to read.
    pub backend: String,
    /// The most tokens in one sequence: the model's context, or what the cache can hold if that is less.
    pub context_length: usize,
    /// The server's limit for a request that states none. It comes before a protocol's own default.
    pub default_max_tokens: Option<usize>,
    /// Every token id is below this.
    pub vocab_size: usize,
    /// The tokens that end a reply.
    pub end_token_ids: Vec<u32>,
    /// The tokenizer's start token, as text.
    pub bos_token: Option<String>,
    /// The tokenizer's end token, as text.
    pub eos_token: Option<String>,
    /// The tokenizer's padding token, as text.
    pub pad_token: Option<String>,
    /// The chat template's source. Without one, chat prompts are refused.
    pub chat_template: Option<String>,
    /// The format in which tool calls are read.
    pub tool_call_parser: Option<&'static str>,
    /// The format in which reasoning is read.
    pub reasoning_parser: Option<&'static str>,
    /// What stands for an image in a raw prompt, if the model takes images.
    pub image_placeholder: Option<String>,
    /// What guesses tokens ahead; empty with speculation off.
    pub drafters: Vec<String>,
}

impl ModelInfo {
    /// Whether prompts may hold images.
    pub fn takes_images(&self) -> bool {
        self.image_placeholder.is_some()
    }
}
