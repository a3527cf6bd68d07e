//! The workloads: who sends what.

use clap::ValueEnum;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::picture::QUESTIONS;

/// Each word is one token, with its leading space, in SmolLM2's vocabulary.
pub const WORDS: [&str; 37] = [
    "river", "stone", "light", "paper", "window", "garden", "market", "engine", "winter", "letter", "music", "table",
    "forest", "bridge", "water", "school", "animal", "family", "number", "picture", "morning", "village", "road",
    "house", "green", "small", "early", "quiet", "open", "found", "made", "took", "under", "over", "near", "before",
    "after",
];

/// Together they are longer than a reply, so that prompt lookup finds no key twice.
const KEYS: [&str; 16] = [
    "is_open_on_public_holidays",
    "has_step_free_access",
    "accepts_card_payments",
    "offers_home_delivery",
    "allows_dogs_inside",
    "serves_breakfast_all_day",
    "needs_a_booking_in_advance",
    "has_seats_in_the_garden",
    "sells_gift_vouchers",
    "is_near_a_railway_station",
    "provides_free_parking",
    "caters_for_large_groups",
    "plays_live_music_at_night",
    "shows_prices_with_tax",
    "employs_more_than_ten_people",
    "was_inspected_this_year",
];

// Output after random words is sampled, so that it does not fall into loops that speculation would guess.
pub const TEMPERATURE: f64 = 1.0;
pub const TOP_K: u32 = 40;
pub const TOP_P: f64 = 0.95;

/// The name of a workload.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Name {
    /// One client, twice: 32 tokens in, 128 out
    Single,
    /// One client, twice: 512 tokens in, 1 out
    Prefill,
    /// One client: 4,096 tokens in, 64 out
    Long,
    /// 10 clients: 8 tokens in, 100 out
    Burst,
    /// 16 clients: 256 tokens in, 128 out
    Serve,
    /// 8 clients, 3 turns each after a shared 1,536-token prefix: 48 tokens in, 32 out
    Agents,
    /// One client, twice: a chat that asks for a small correction to a document, 256 greedy tokens out
    Edit,
    /// One client: a chat about a new picture, then another question about it, 1 token out
    Vision,
    /// `single`, under a schema of free strings
    Schema,
    /// `single`, under a schema of mostly fixed keys
    SchemaKeys,
    /// `prefill`, with the logprob of every prompt token
    PromptLogprobs,
    /// SGLang's /v1/score: 64 items of 8 tokens against a 512-token query
    Score,
    /// A prefill of as many tokens as `score` has distinct ones
    ScorePrefill,
    /// One short request
    Warmup,
}

/// What is new in each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// This many random words.
    Words(usize),
    /// A document to correct.
    Edit,
    /// A question about the client's picture.
    Picture,
}

/// What each request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    /// This many tokens.
    Tokens(usize),
    /// One token, and the prompt's logprobs.
    PromptLogprobs,
    /// Label scores for [`SCORE_ITEMS`] items, with the prompt as the query.
    Scores,
}

pub const SCORE_ITEMS: usize = 64;
pub const SCORE_ITEM_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub name: Name,
    pub clients: usize,
    /// Requests per client, one after another.
    pub turns: usize,
    pub input: Input,
    pub ask: Ask,
    /// Tokens that every request starts with.
    pub shared: usize,
    /// Whether a client's earlier turns stay in its prompt.
    pub history: bool,
}

impl Workload {
    pub fn named(name: Name) -> Self {
        let new = |clients, turns, input, ask| Self { name, clients, turns, input, ask, shared: 0, history: false };
        let plain = |clients, turns, words, ask| new(clients, turns, Input::Words(words), ask);
        match name {
            Name::Single | Name::Schema | Name::SchemaKeys => plain(1, 2, 32, Ask::Tokens(128)),
            Name::Prefill => plain(1, 2, 512, Ask::Tokens(1)),
            Name::Long => plain(1, 1, 4096, Ask::Tokens(64)),
            Name::Burst => plain(10, 1, 8, Ask::Tokens(100)),
            Name::Serve => plain(16, 1, 256, Ask::Tokens(128)),
            Name::Agents => Self { shared: 1536, history: true, ..plain(8, 3, 48, Ask::Tokens(32)) },
            Name::Edit => new(1, 2, Input::Edit, Ask::Tokens(256)),
            Name::Vision => new(1, QUESTIONS.len(), Input::Picture, Ask::Tokens(1)),
            Name::PromptLogprobs => plain(1, 2, 512, Ask::PromptLogprobs),
            Name::Score => plain(1, 1, 512, Ask::Scores),
            Name::ScorePrefill => plain(1, 1, 512 + SCORE_ITEMS * SCORE_ITEM_TOKENS, Ask::Tokens(1)),
            Name::Warmup => plain(1, 1, 32, Ask::Tokens(4)),
        }
    }

    /// The JSON Schema of the replies: a list that is too long to end within any request.
    pub fn schema(&self) -> Option<Value> {
        let items = match self.name {
            Name::Schema => json!({"type": "string"}),
            Name::SchemaKeys => {
                let properties: Value = KEYS.into_iter().map(|key| (key, json!({"type": "boolean"}))).collect();
                json!({"type": "object", "properties": properties, "required": KEYS, "additionalProperties": false})
            }
            _ => return None,
        };
        Some(json!({"type": "array", "items": items, "minItems": 1000}))
    }

    /// Whether the work is generating, as opposed to reading prompts.
    pub fn generates(&self) -> bool {
        matches!(self.ask, Ask::Tokens(2..))
    }

    /// The prompt tokens that a server with a perfect cache would compute. A chat's depend on the model.
    pub fn distinct_prompt_tokens(&self) -> Option<usize> {
        let Input::Words(words) = self.input else { return None };
        let items = if self.ask == Ask::Scores { SCORE_ITEMS * SCORE_ITEM_TOKENS } else { 0 };
        Some(self.shared + self.clients * self.turns * (words + items))
    }
}

/// `count` random words.
pub fn words(random: &mut Rng, count: usize) -> String {
    (0..count).flat_map(|_| [" ", WORDS[random.usize(..WORDS.len())]]).collect()
}
