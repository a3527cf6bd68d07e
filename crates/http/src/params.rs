//! The parameters that every API takes.

use std::collections::BTreeMap;

use russet_service::{Field, Params, limits};
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::constraint::{Constraints, Given};
use crate::error::ApiError;
use crate::input::OneOrMany;
use crate::object::{Object, groups};
use crate::turns::Thinking;

groups! {
    /// How to choose tokens, when to stop, and what the output must match.
    pub struct Parameters {
        sampling: Sampling,
        constraints: Constraints,
    }
}

impl Parameters {
    /// `own` is any constraint in fields that only one API knows.
    pub fn translate(
        self,
        object: &Object,
        own: impl IntoIterator<Item = Given>,
    ) -> Result<(Params, Spelling), ApiError> {
        let (field, constraint) = self.constraints.only(object, own)?.unzip();
        let spelling = Spelling { limit: self.sampling.limit().map(|(name, _)| name), constraint: field };
        Ok((Params { constraint, ..self.sampling.into_params() }, spelling))
    }
}

/// A signed or unsigned 64-bit seed. As on other servers, -1 asks for a random one.
#[derive(JsonSchema)]
#[schemars(with = "i64", inline)]
struct Seed(Option<u64>);

impl<'de> Deserialize<'de> for Seed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = serde_json::Number::deserialize(deserializer)?;
        let seed = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
        let seed = seed.ok_or_else(|| D::Error::custom("it must be a whole number of at most 64 bits"))?;
        Ok(Self((number.as_i64() != Some(-1)).then_some(seed)))
    }
}

/// The fields that choose tokens and end the output, under every API's names.
#[derive(Deserialize, JsonSchema)]
struct Sampling {
    /// Choices for each prompt.
    #[schemars(range(min = 1, max = limits::CHOICES_PER_PROMPT))]
    n: Option<i64>,
    /// The most tokens to generate. A limit beyond the context is clamped.
    #[schemars(range(min = 0))]
    max_tokens: Option<i64>,
    #[schemars(range(min = 0))]
    max_completion_tokens: Option<i64>,
    #[schemars(range(min = 0))]
    max_new_tokens: Option<i64>,
    #[schemars(range(min = 0))]
    max_output_tokens: Option<i64>,
    /// llama.cpp's name for the limit; -1 is none.
    #[schemars(range(min = -1))]
    n_predict: Option<i64>,
    #[schemars(range(min = 0))]
    min_tokens: Option<i64>,
    #[schemars(range(min = 0))]
    min_new_tokens: Option<i64>,
    /// Zero is greedy.
    #[schemars(range(min = 0))]
    temperature: Option<f64>,
    /// -1 keeps every token.
    #[schemars(range(min = -1))]
    top_k: Option<i64>,
    #[schemars(range(min = 0, max = 1))]
    top_p: Option<f64>,
    #[schemars(range(min = 0, max = 1))]
    min_p: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f64>,
    #[schemars(extend("exclusiveMinimum" = 0))]
    repetition_penalty: Option<f64>,
    /// Token ids, each with a bias from -100 to 100.
    #[schemars(extend("maxProperties" = limits::TOKEN_LIST))]
    logit_bias: Option<BTreeMap<u32, f64>>,
    #[schemars(length(min = 1, max = limits::TOKEN_LIST))]
    allowed_token_ids: Option<Vec<u32>>,
    seed: Option<Seed>,
    sampling_seed: Option<Seed>,
    stop: Option<OneOrMany<String>>,
    stop_sequences: Option<OneOrMany<String>>,
    #[schemars(length(max = limits::TOKEN_LIST))]
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    no_stop_trim: Option<bool>,
    skip_special_tokens: Option<bool>,
    add_special_tokens: Option<bool>,
    parallel_tool_calls: Option<bool>,
    /// The model's reasoning is ended for it after this many tokens; -1 is no budget.
    #[schemars(range(min = -1))]
    thinking_token_budget: Option<i64>,
    thinking: Option<Thinking>,
    /// Only requests with the same salt share the prefix cache.
    #[schemars(length(min = 1, max = limits::CACHE_SALT_CHARS))]
    cache_salt: Option<String>,
    /// SGLang's; it works as a further salt.
    extra_key: Option<String>,
}

impl Sampling {
    /// The output limit, and the name under which it came.
    fn limit(&self) -> Option<(&'static str, i64)> {
        let limits = [
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_new_tokens", self.max_new_tokens),
            ("max_output_tokens", self.max_output_tokens),
            ("n_predict", self.n_predict.filter(|&limit| limit != -1)),
            ("max_tokens", self.max_tokens),
        ];
        limits.into_iter().find_map(|(name, limit)| Some((name, limit?)))
    }

    fn into_params(self) -> Params {
        let budget = self.thinking.as_ref().and_then(|thinking| thinking.budget_tokens);
        Params {
            n: self.n,
            max_tokens: self.limit().map(|(_, limit)| limit),
            min_tokens: self.min_tokens.max(self.min_new_tokens),
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            repetition_penalty: self.repetition_penalty,
            logit_bias: self.logit_bias.into_iter().flatten().collect(),
            allowed_token_ids: self.allowed_token_ids,
            seed: self.seed.or(self.sampling_seed).and_then(|seed| seed.0),
            stop: self.stop.into_iter().chain(self.stop_sequences).flat_map(OneOrMany::into_vec).collect(),
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            ignore_eos: self.ignore_eos == Some(true),
            include_stop: self.include_stop_str_in_output == Some(true) || self.no_stop_trim == Some(true),
            skip_special_tokens: self.skip_special_tokens,
            add_special_tokens: self.add_special_tokens,
            parallel_tool_calls: self.parallel_tool_calls,
            thinking_budget: budget.or(self.thinking_token_budget.filter(|&budget| budget != -1)),
            cache_salt: salt(self.cache_salt, self.extra_key),
            ..Params::default()
        }
    }
}

/// The names under which a request sent the values that have several.
#[derive(Clone, Copy, Default)]
pub struct Spelling {
    limit: Option<&'static str>,
    constraint: Option<&'static str>,
}

impl Spelling {
    pub fn of(self, field: Field) -> Option<&'static str> {
        match field {
            Field::MaxTokens => self.limit,
            Field::Constraint => self.constraint,
            _ => None,
        }
    }
}

/// One salt for two, that no other pair has. Routers fill in an empty `extra`.
pub fn salt(salt: Option<String>, extra: Option<String>) -> Option<String> {
    match (salt, extra.filter(|extra| !extra.is_empty())) {
        (Some(salt), Some(extra)) => Some(format!("{}:{salt}{extra}", salt.len())),
        (salt, extra) => salt.or(extra),
    }
}

/// Checks an id that a client chose, which every event of a stream repeats.
pub fn check_id(field: &str, id: &str) -> Result<(), ApiError> {
    if id.len() > limits::ID_BYTES {
        return Err(ApiError::invalid(field, &format!("must be at most {} bytes", limits::ID_BYTES)));
    }
    Ok(())
}

/// Gives `params` an API's own default output limit, unless the request or the server's settings state one.
pub fn default_limit(params: &mut Params, server_default: Option<usize>, api_default: i64) {
    if params.max_tokens.is_none() && server_default.is_none() {
        params.max_tokens = Some(api_default.max(params.min_tokens.unwrap_or(0)));
    }
}
