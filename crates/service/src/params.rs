//! The checks on parameters that do not depend on a prompt, and the defaults that fill them in.

use std::sync::Arc;

use russet_chat::{StopStrings, StreamOptions};
use russet_engine::{LogprobParams, PromptLogprobParams, SamplingParams};

use crate::error::{at_most, require};
use crate::reply::Wishes;
use crate::service::Loaded;
use crate::text::Encoding;
use crate::{Error, Field, Params, limits};

/// Parameters that have passed every check that does not depend on a prompt.
pub(crate) struct Checked {
    pub(crate) choices: usize,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) sampling: SamplingParams,
    pub(crate) seed: Option<u64>,
    pub(crate) logprobs: Option<LogprobParams>,
    pub(crate) prompt_logprobs: Option<PromptLogprobParams>,
    pub(crate) text: StreamOptions,
    pub(crate) wishes: Wishes,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) encoding: Encoding,
    pub(crate) progress: bool,
    pub(crate) repeats_prompt_ids: bool,
}

impl Checked {
    pub(crate) fn new(mut params: Params, loaded: &Loaded) -> Result<Self, Error> {
        check_lengths(&params)?;
        let max_tokens = count(Field::MaxTokens, params.max_tokens, 0, usize::MAX)?.or(loaded.info.default_max_tokens);
        let end_tokens = if params.ignore_eos { Vec::new() } else { loaded.info.end_token_ids.clone() };
        let sampling = sampling(&params, &end_tokens, loaded)?;
        let (logprobs, prompt_logprobs) = logprobs(&params, max_tokens == Some(0))?;
        let thinking_budget = count(Field::ThinkingBudget, params.thinking_budget, 0, usize::MAX)?;
        let wishes = Wishes::take(&mut params, thinking_budget);
        let mut stop_tokens = params.stop_token_ids;
        stop_tokens.sort_unstable();
        let text = StreamOptions {
            skip_special_tokens: params.skip_special_tokens.unwrap_or(true),
            stop: StopStrings::new(params.stop),
            include_stop: params.include_stop,
            min_tokens: sampling.min_tokens,
            ..StreamOptions::default()
        };
        Ok(Self {
            choices: count(Field::N, params.n, 1, limits::CHOICES_PER_PROMPT)?.unwrap_or(1),
            max_tokens,
            sampling,
            seed: params.seed,
            logprobs,
            prompt_logprobs,
            text,
            wishes,
            end_tokens,
            stop_tokens,
            encoding: Encoding {
                add_special_tokens: params.add_special_tokens,
                echo: params.echo,
                cache_salt: params.cache_salt.map(Arc::from),
            },
            progress: params.progress,
            repeats_prompt_ids: params.repeats_prompt_ids,
        })
    }
}

fn check_lengths(params: &Params) -> Result<(), Error> {
    let lists = [
        (Field::LogitBias, params.logit_bias.len()),
        (Field::AllowedTokenIds, params.allowed_token_ids.as_ref().map_or(0, Vec::len)),
        (Field::StopTokenIds, params.stop_token_ids.len()),
        (Field::LogprobTokenIds, params.logprob_token_ids.len()),
    ];
    lists.into_iter().try_for_each(|(field, length)| at_most(field, length, limits::TOKEN_LIST, "token ids"))?;
    check_salt(params.cache_salt.as_deref())?;
    at_most(Field::Stop, params.stop.len(), limits::STOP_STRINGS, "strings")?;
    let longest = params.stop.iter().map(String::len).max().unwrap_or(0);
    at_most(Field::Stop, longest, limits::STOP_STRING_BYTES, "bytes in one string")
}

pub(crate) fn check_salt(salt: Option<&str>) -> Result<(), Error> {
    let length = salt.map_or(1, |salt| salt.chars().count());
    require((1..=limits::CACHE_SALT_CHARS).contains(&length), Field::CacheSalt, || {
        format!("has {length} characters; send from 1 to {}, or leave it out", limits::CACHE_SALT_CHARS)
    })
}

/// The client's values over the checkpoint's over the sampler's own.
fn sampling(params: &Params, end_tokens: &[u32], loaded: &Loaded) -> Result<SamplingParams, Error> {
    let (model, plain) = (&loaded.defaults, SamplingParams::default());
    let narrow = |value: f64| (value as f32).clamp(f32::MIN, f32::MAX);
    let pick = |client: Option<f64>, model: Option<f32>, plain: f32| client.map(narrow).or(model).unwrap_or(plain);
    let top_k = count(Field::TopK, params.top_k.map(|k| if k == -1 { 0 } else { k }), 0, usize::MAX)?;
    let sampling = SamplingParams {
        temperature: pick(params.temperature, model.temperature, plain.temperature),
        top_k: top_k.or(model.top_k).unwrap_or(plain.top_k),
        top_p: pick(params.top_p, model.top_p, plain.top_p),
        min_p: pick(params.min_p, model.min_p, plain.min_p),
        repetition_penalty: pick(params.repetition_penalty, model.repetition_penalty, plain.repetition_penalty),
        frequency_penalty: pick(params.frequency_penalty, None, plain.frequency_penalty),
        presence_penalty: pick(params.presence_penalty, None, plain.presence_penalty),
        logit_bias: params.logit_bias.iter().map(|&(token, bias)| (token, narrow(bias))).collect(),
        allowed_token_ids: params.allowed_token_ids.clone(),
        stop_token_ids: [end_tokens, &params.stop_token_ids].concat(),
        min_tokens: count(Field::MinTokens, params.min_tokens, 0, usize::MAX)?.unwrap_or(0),
        ..plain
    };
    sampling.check(loaded.info.vocab_size)?;
    Ok(sampling)
}

/// What to report of the output and of the prompt. A request whose answer would hold none of it is refused.
fn logprobs(params: &Params, reads_only: bool) -> Result<(Option<LogprobParams>, Option<PromptLogprobParams>), Error> {
    let token_ids = &params.logprob_token_ids;
    let wanted = |field, top| {
        let top = count(field, top, 0, limits::ALTERNATIVES)?;
        Ok::<_, Error>(top.map(|top| LogprobParams { top, token_ids: token_ids.clone() }))
    };
    let output = wanted(Field::Logprobs, params.logprobs)?;
    let prompt = wanted(Field::PromptLogprobs, params.prompt_logprobs)?;
    let start = count(Field::PromptLogprobsStart, params.prompt_logprobs_start, 0, usize::MAX)?;
    let needs_logprobs = || "has no effect unless logprobs are asked for; ask for them, or leave it out".into();
    require(start.is_none() || prompt.is_some(), Field::PromptLogprobsStart, needs_logprobs)?;
    require(token_ids.is_empty() || output.is_some() || prompt.is_some(), Field::LogprobTokenIds, needs_logprobs)?;
    // With no output, only the chosen ids of the next position are left to report.
    let is_empty = reads_only && token_ids.is_empty();
    require(!is_empty || output.is_none() || prompt.is_some(), Field::Logprobs, || {
        "would be empty, as the token limit is 0; raise the limit, or ask for the prompt's logprobs".into()
    })?;
    Ok((output.filter(|_| !is_empty), prompt.map(|params| PromptLogprobParams { start: start.unwrap_or(0), params })))
}

fn count(field: Field, value: Option<i64>, least: usize, most: usize) -> Result<Option<usize>, Error> {
    let Some(value) = value else { return Ok(None) };
    let count = usize::try_from(value).ok().filter(|count| (least..=most).contains(count));
    require(count.is_some(), field, || match most {
        usize::MAX => format!("must be {least} or more, not {value}"),
        _ => format!("must be from {least} to {most}, not {value}"),
    })?;
    Ok(count)
}
