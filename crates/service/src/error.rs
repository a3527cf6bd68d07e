//! Why a request was refused or failed.

use std::fmt;
use std::time::Duration;

use russet_chat::RenderError;
use russet_engine::{InvalidParam, SubmitError};

use crate::limits;

/// A field of a request. A frontend maps the ones that its protocol spells differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the field of that name in a request or conversation")]
pub enum Field {
    Prompt,
    Messages,
    /// The images beside a raw prompt.
    Images,
    ContinueFinalMessage,
    TemplateKwargs,
    Tools,
    ToolChoice,
    Constraint,
    ReasoningEffort,
    ThinkingBudget,
    Params,
    N,
    MaxTokens,
    MinTokens,
    Temperature,
    TopK,
    TopP,
    MinP,
    FrequencyPenalty,
    PresencePenalty,
    RepetitionPenalty,
    LogitBias,
    AllowedTokenIds,
    Stop,
    StopTokenIds,
    Logprobs,
    PromptLogprobs,
    PromptLogprobsStart,
    LogprobTokenIds,
    CacheSalt,
    Query,
    Items,
    LabelTokenIds,
    /// The ids to detokenize.
    Tokens,
    /// A field that only a frontend knows, in its spelling.
    Other(&'static str),
}

impl Field {
    /// The fields that the engine's checks can name.
    const CHECKED_BY_ENGINE: [Self; 17] = [
        Self::Prompt,
        Self::Images,
        Self::MaxTokens,
        Self::MinTokens,
        Self::Temperature,
        Self::TopP,
        Self::MinP,
        Self::FrequencyPenalty,
        Self::PresencePenalty,
        Self::RepetitionPenalty,
        Self::LogitBias,
        Self::AllowedTokenIds,
        Self::StopTokenIds,
        Self::PromptLogprobsStart,
        Self::LogprobTokenIds,
        Self::LabelTokenIds,
        Self::Tokens,
    ];

    /// The usual spelling: that of OpenAI's completions and vLLM's extensions where they have the field.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prompt => "prompt",
            Self::Messages => "messages",
            Self::Images => "images",
            Self::ContinueFinalMessage => "continue_final_message",
            Self::TemplateKwargs => "chat_template_kwargs",
            Self::Tools => "tools",
            Self::ToolChoice => "tool_choice",
            Self::Constraint => "response_format",
            Self::ReasoningEffort => "reasoning_effort",
            Self::ThinkingBudget => "thinking_token_budget",
            Self::Params => "sampling_params",
            Self::N => "n",
            Self::MaxTokens => "max_tokens",
            Self::MinTokens => "min_tokens",
            Self::Temperature => "temperature",
            Self::TopK => "top_k",
            Self::TopP => "top_p",
            Self::MinP => "min_p",
            Self::FrequencyPenalty => "frequency_penalty",
            Self::PresencePenalty => "presence_penalty",
            Self::RepetitionPenalty => "repetition_penalty",
            Self::LogitBias => "logit_bias",
            Self::AllowedTokenIds => "allowed_token_ids",
            Self::Stop => "stop",
            Self::StopTokenIds => "stop_token_ids",
            Self::Logprobs => "logprobs",
            Self::PromptLogprobs => "prompt_logprobs",
            Self::PromptLogprobsStart => "logprob_start_len",
            Self::LogprobTokenIds => "logprob_token_ids",
            Self::CacheSalt => "cache_salt",
            Self::Query => "query",
            Self::Items => "items",
            Self::LabelTokenIds => "label_token_ids",
            Self::Tokens => "tokens",
            Self::Other(name) => name,
        }
    }
}

/// The class of an [`Error`], which decides its status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request cannot be served as it is.
    Invalid,
    /// Invalid, because a prompt does not fit the context or the cache.
    TooLong,
    /// The queue is full; the same request may work later.
    Overloaded,
    /// The time limit passed.
    Timeout,
    /// The server is shutting down, or its engine has stopped.
    Unavailable,
    /// A step failed.
    Internal,
}

impl ErrorKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::TooLong => "too_long",
            Self::Overloaded => "overloaded",
            Self::Timeout => "timeout",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }
}

/// A refusal or a failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    field: Option<Field>,
    /// With a field, the rest of a sentence that starts with its name.
    problem: String,
    retry_after: Duration,
}

impl Error {
    /// A refusal. `problem` completes a sentence that starts with the field's name, and gives the remedy.
    pub fn invalid(field: Field, problem: impl Into<String>) -> Self {
        Self { field: Some(field), ..Self::failure(ErrorKind::Invalid, problem.into()) }
    }

    /// Refuses a field that needs a feature, such as "beam search", that the server does not have.
    pub fn unsupported(field: Field, feature: &str) -> Self {
        Self::invalid(field, format!("needs {feature}, which this server does not support; leave it out"))
    }

    pub(crate) fn too_long(field: Field, problem: String) -> Self {
        Self { field: Some(field), ..Self::failure(ErrorKind::TooLong, problem) }
    }

    pub(crate) fn timeout(limit: Duration) -> Self {
        Self::failure(ErrorKind::Timeout, format!("the request did not finish within its time limit of {limit:?}"))
    }

    pub(crate) fn overloaded(problem: &str) -> Self {
        Self::failure(ErrorKind::Overloaded, problem.into())
    }

    pub(crate) fn unavailable(problem: &str) -> Self {
        Self::failure(ErrorKind::Unavailable, problem.into())
    }

    pub(crate) fn stopped() -> Self {
        SubmitError::Stopped.into()
    }

    pub(crate) fn internal(problem: impl Into<String>) -> Self {
        Self::failure(ErrorKind::Internal, problem.into())
    }

    fn failure(kind: ErrorKind, problem: String) -> Self {
        Self { kind, field: None, problem, retry_after: limits::RETRY_AFTER }
    }

    /// Names `to` in place of `from`.
    pub(crate) fn moved(self, from: Field, to: Field) -> Self {
        Self { field: self.field.map(|field| if field == from { to } else { field }), ..self }
    }

    /// Says which entry of a batch is at fault.
    pub(crate) fn in_entry(self, index: usize) -> Self {
        Self { problem: format!("(entry {index} of the batch) {}", self.problem), ..self }
    }

    pub(crate) fn retried_after(self, retry_after: Duration) -> Self {
        Self { retry_after, ..self }
    }

    /// For an [overloaded](ErrorKind::Overloaded) server, when to try again: a whole number of seconds, at least one.
    pub fn retry_after(&self) -> Option<Duration> {
        (self.kind == ErrorKind::Overloaded).then_some(self.retry_after)
    }

    /// The class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The field at fault; every refusal has one.
    pub fn field(&self) -> Option<Field> {
        self.field
    }

    /// The same error, with its field under a protocol's own name where `spelling` gives one.
    #[must_use]
    pub fn respelled(self, spelling: impl FnOnce(Field) -> Option<&'static str>) -> Self {
        Self { field: self.field.map(|field| spelling(field).map_or(field, Field::Other)), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field {
            Some(field) => write!(f, "`{}` {}", field.name(), self.problem),
            None => f.write_str(&self.problem),
        }
    }
}

impl std::error::Error for Error {}

impl From<RenderError> for Error {
    fn from(error: RenderError) -> Self {
        let field = match error {
            RenderError::ContinueAndGenerate | RenderError::FinalMessageHidden => Field::ContinueFinalMessage,
            RenderError::ReservedVariable(_) => Field::TemplateKwargs,
            RenderError::ToolsHidden | RenderError::UnlistedParameters(_) | RenderError::SchemasTooLarge => {
                Field::Tools
            }
            RenderError::UnknownEffort(_) => Field::ReasoningEffort,
            _ => Field::Messages,
        };
        Self::invalid(field, error.to_string())
    }
}

impl From<InvalidParam> for Error {
    fn from(InvalidParam { field: name, problem }: InvalidParam) -> Self {
        let field = Field::CHECKED_BY_ENGINE.into_iter().find(|field| field.name() == name);
        Self::invalid(field.unwrap_or(Field::Other(name)), problem)
    }
}

impl From<SubmitError> for Error {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Invalid(invalid) => invalid.into(),
            SubmitError::QueueFull => Self::overloaded(&error.to_string()),
            SubmitError::Stopped => Self::unavailable(&error.to_string()),
        }
    }
}

pub(crate) fn require(holds: bool, field: Field, problem: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::invalid(field, problem())) }
}

/// Enforces one of the [`limits`](crate::limits).
pub(crate) fn at_most(field: Field, count: usize, limit: usize, unit: &str) -> Result<(), Error> {
    require(count <= limit, field, || format!("has {count} {unit}, but the limit is {limit}; send fewer"))
}
