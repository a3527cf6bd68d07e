//! The features that can be timed, and what each adds to a request.

use clap::ValueEnum;
use fastrand::Rng;
use russet_service::{Constraint, Effort, Params, Prompt, ToolChoice, limits};

use super::input::Input;
use super::schemas;
use crate::workload::{TOP_P, WORDS};

/// As many as OpenAI's API allows.
const ALTERNATIVES: i64 = 20;
const BIASES: u32 = 300;

/// Something that a request can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Feature {
    /// English text
    Text,
    /// Text in 20 other languages, with emoji
    Languages,
    /// Source code
    Code,
    /// A chat of one message, or of 201
    Chat,
    /// A chat with one tool, or with 50
    Tools,
    /// The same, with a call required
    Calls,
    /// A chat whose reply starts with reasoning
    Reasoning,
    /// A chat about one picture, or 16, that the server has seen
    Images,
    /// 20 logprobs for each token of a chat's reply
    ChatLogprobs,
    /// 20 logprobs for each token after a text
    Logprobs,
    /// 20 logprobs for each of 256 new prompt tokens, divided among the clients
    PromptLogprobs,
    /// Label scores for 64 new items of 4 tokens, divided among the clients
    Score,
    /// Top-p alone
    TopP,
    /// Top-k, top-p and min-p
    Filters,
    /// All three penalties, and a bias for 300 tokens
    Penalties,
    /// 64 stop strings
    Stops,
    /// Four choices for each request, beside four times the requests
    Choices,
    /// A JSON Schema of 200 fields
    Schema,
    /// The same, but new to the server in each round
    NewSchema,
    /// A regular expression
    Regex,
    /// A recursive grammar
    Grammar,
    /// A partition of the prefix cache
    Salt,
    /// A reply that is not streamed
    Unstreamed,
}

impl Feature {
    pub fn input(self) -> Input {
        match self {
            Self::Languages => Input::Languages,
            Self::Code => Input::Code,
            Self::Chat | Self::ChatLogprobs | Self::Reasoning => Input::Chat,
            Self::Tools | Self::Calls => Input::Tools,
            Self::Images => Input::Pictures,
            _ => Input::Prose,
        }
    }

    /// Whether it is about new prompt tokens, as opposed to a reply.
    pub fn reads(self) -> bool {
        matches!(self, Self::PromptLogprobs | Self::Score)
    }

    pub fn choices(self) -> usize {
        if self == Self::Choices { 4 } else { 1 }
    }

    pub fn adapt(self, prompt: &mut Prompt) {
        if let (Self::Reasoning, Prompt::Chat(chat)) = (self, prompt) {
            chat.reasoning_effort = Some(Effort::Medium);
        }
    }

    /// What every client of one round sends. Their prompts share `shared_tokens`.
    pub fn params(self, shared_tokens: usize, random: &mut Rng) -> Params {
        let mut params = Params::default();
        match self {
            Self::Calls => params.tool_choice = ToolChoice::Required,
            Self::ChatLogprobs | Self::Logprobs => params.logprobs = Some(ALTERNATIVES),
            Self::PromptLogprobs => {
                (params.logprobs, params.prompt_logprobs) = (Some(ALTERNATIVES), Some(ALTERNATIVES));
                params.prompt_logprobs_start = Some(shared_tokens as i64);
            }
            Self::TopP => params.top_p = Some(TOP_P),
            Self::Filters => (params.top_k, params.top_p, params.min_p) = (Some(200), Some(TOP_P), Some(0.01)),
            Self::Penalties => {
                (params.frequency_penalty, params.presence_penalty) = (Some(0.5), Some(0.5));
                params.repetition_penalty = Some(1.1);
                params.logit_bias = (1..=BIASES).map(|index| (index * 100, random.f64() - 0.5)).collect();
            }
            Self::Stops => {
                let stop = |index: usize| format!(" {} {index}:END", WORDS[index % WORDS.len()]);
                params.stop = (0..limits::STOP_STRINGS).map(stop).collect();
            }
            Self::Choices => params.n = Some(self.choices() as i64),
            Self::Schema => params.constraint = Some(Constraint::JsonSchema(schemas::large(0))),
            Self::NewSchema => params.constraint = Some(Constraint::JsonSchema(schemas::large(random.u32(1..)))),
            Self::Regex => params.constraint = Some(Constraint::Regex(schemas::REGEX.into())),
            Self::Grammar => params.constraint = Some(Constraint::Grammar(schemas::GRAMMAR.into())),
            Self::Salt => params.cache_salt = Some("a tenant's secret".into()),
            _ => {}
        }
        params
    }
}
