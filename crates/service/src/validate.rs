//! The one validation: a request becomes sequences that the engine can serve, or a refusal that names a field.

use std::sync::Arc;

use russet_chat::{StopStrings, StreamOptions};
use russet_engine::{LogprobParams, PromptLogprobParams, Request as Sequence, SamplingParams};

use crate::error::{at_most, require};
use crate::images::{Gallery, Inspected};
use crate::reply::{Shape, Wishes};
use crate::service::Loaded;
use crate::text::{Encoded, Encoding};
use crate::{Constraint, Error, Field, Params, Prompt, Request, limits};

/// A request that can be served.
pub(crate) struct Validated {
    /// One for each choice, by prompt.
    pub(crate) sequences: Vec<Sequence>,
    /// The images of each sequence, until they are decoded.
    pub(crate) images: Vec<Vec<Arc<Inspected>>>,
    /// One for each prompt.
    pub(crate) plans: Vec<Plan>,
}

/// What the service does with the engine's events for the choices of one prompt.
pub(crate) struct Plan {
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) choices: usize,
    pub(crate) progress: bool,
    /// The first prompt token to report, if the prompt is reported.
    pub(crate) report_from: Option<usize>,
    pub(crate) echo: Option<String>,
    pub(crate) text: StreamOptions,
    /// The model's end tokens, unless they are ignored.
    pub(crate) end_tokens: Vec<u32>,
    /// The request's stop tokens, sorted.
    pub(crate) stop_tokens: Vec<u32>,
    /// As [`Shape::grammars`], until they are compiled.
    grammars: Vec<(Arc<Constraint>, Field)>,
    cache_salt: Option<Arc<str>>,
}

impl Validated {
    pub(crate) fn new(request: Request, mut gallery: Gallery, loaded: &Loaded) -> Result<Self, Error> {
        let Request { prompts, params, .. } = request;
        let count = prompts.len();
        require(count > 0, Field::Prompt, || "is an empty list; send at least one prompt".into())?;
        require(params.len() == 1 || params.len() == count, Field::Params, || {
            format!("has {} entries for {count} prompts; send one for all, or one for each", params.len())
        })?;
        let checked = params.into_iter().map(|params| Checked::new(params, loaded)).collect::<Result<Vec<_>, _>>()?;
        let choices = checked.iter().cycle().take(count).map(|params| params.choices).sum();
        let field = if choices > count { Field::N } else { Field::Prompt };
        at_most(field, choices, limits::CHOICES.min(loaded.engine.capabilities().max_requests), "choices in all")?;

        let mut validated = Self { sequences: Vec::new(), images: Vec::new(), plans: Vec::new() };
        let (mut tokens, mut reported) = (0, 0);
        for (index, (prompt, params)) in prompts.into_iter().zip(checked.iter().cycle()).enumerate() {
            let field = prompt.field();
            let located = |error: Error| if count > 1 { error.in_entry(index) } else { error };
            let encoded = loaded.encode(&prompt, &params.encoding, &mut gallery).map_err(located)?;
            validated.images.extend(std::iter::repeat_n(encoded.images.clone(), params.choices));
            let (sequence, plan) = params.apply(&prompt, encoded, loaded).map_err(located)?;
            tokens += plan.prompt.len();
            at_most(field, tokens, limits::TOKENS, "tokens in all")?;
            reported += plan.choices * reported_values(&sequence, &plan);
            let field = if sequence.logprobs.is_some() { Field::Logprobs } else { Field::PromptLogprobs };
            require(reported <= limits::LOGPROBS, field, || {
                let limit = limits::LOGPROBS;
                format!("asks for over {limit} values; lower the token limit, or ask for fewer alternatives or choices")
            })?;
            validated.sequences.extend((0..plan.choices as u32).map(|choice| {
                let mut sequence = sequence.clone();
                sequence.sampling.choice = choice;
                // The other choices repeat the first one's scores.
                sequence.prompt_logprobs.take_if(|_| choice > 0);
                sequence
            }));
            validated.plans.push(plan);
        }
        Ok(validated)
    }

    pub(crate) fn has_grammars(&self) -> bool {
        self.plans.iter().any(|plan| !plan.grammars.is_empty())
    }

    /// Gives each sequence its grammar.
    pub(crate) async fn compile_grammars(&mut self, loaded: &Loaded) -> Result<(), Error> {
        let mut sequences = self.sequences.iter_mut();
        // Prompts that share their parameters, and so their salt, share the constraint.
        let mut last: Option<(Arc<Constraint>, _)> = None;
        for plan in &mut self.plans {
            let mut grammar = None;
            for (source, field) in std::mem::take(&mut plan.grammars) {
                let compiled = match last.take().filter(|(known, _)| Arc::ptr_eq(known, &source)) {
                    Some((_, compiled)) => compiled,
                    None => loaded.grammars.compile(&source, &plan.cache_salt, field).await?,
                };
                grammar = Some(Arc::clone(&compiled));
                last = Some((source, compiled));
            }
            sequences.by_ref().take(plan.choices).for_each(|sequence| sequence.grammar.clone_from(&grammar));
        }
        Ok(())
    }
}

/// How many values one choice can report.
fn reported_values(sequence: &Sequence, plan: &Plan) -> usize {
    let width = |params: &LogprobParams| 1 + params.top + params.token_ids.len();
    let prompt_width = sequence.prompt_logprobs.as_ref().map_or(1, |prompt| width(&prompt.params));
    let prompt_positions = plan.report_from.map_or(0, |start| plan.prompt.len() - start);
    prompt_positions * prompt_width + sequence.max_tokens.max(1) * sequence.logprobs.as_ref().map_or(0, width)
}

/// Parameters that have passed every check that does not depend on a prompt.
struct Checked {
    choices: usize,
    max_tokens: Option<usize>,
    sampling: SamplingParams,
    seed: Option<u64>,
    logprobs: Option<LogprobParams>,
    prompt_logprobs: Option<PromptLogprobParams>,
    text: StreamOptions,
    wishes: Wishes,
    end_tokens: Vec<u32>,
    stop_tokens: Vec<u32>,
    encoding: Encoding,
    progress: bool,
}

impl Checked {
    fn new(mut params: Params, loaded: &Loaded) -> Result<Self, Error> {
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
        })
    }

    fn apply(&self, prompt: &Prompt, encoded: Encoded, loaded: &Loaded) -> Result<(Sequence, Plan), Error> {
        let (field, image_field) = (prompt.field(), prompt.image_field());
        let Encoded { ids, echo, images, turn_starts, opening } = encoded;
        let (length, min_tokens) = (ids.len(), self.sampling.min_tokens);
        require(length > 0, field, || "is empty; send at least one token".into())?;
        let max_tokens = self.clamp(length, field, loaded)?;
        require(min_tokens <= max_tokens, Field::MinTokens, || {
            format!("is {min_tokens}, but the token limit and the context allow {max_tokens}; lower it")
        })?;
        let start = self.prompt_logprobs.as_ref().map(|prompt| prompt.start);
        require(start <= Some(length), Field::PromptLogprobsStart, || {
            format!("is beyond the prompt, which has {length} tokens; lower it")
        })?;
        // The first token reported has no logprob, so scoring starts at the one after it.
        let scored =
            self.prompt_logprobs.clone().map(|prompt| PromptLogprobParams { start: prompt.start + 1, ..prompt });
        let Shape { reply, reasoning, grammars } = self.wishes.shape(prompt, opening, max_tokens, loaded)?;
        let sequence = Sequence {
            prompt: ids.into(),
            max_tokens,
            sampling: SamplingParams { seed: self.seed.unwrap_or_else(|| fastrand::u64(..)), ..self.sampling.clone() },
            logprobs: self.logprobs.clone(),
            prompt_logprobs: scored.filter(|scored| scored.start < length),
            grammar: None,
            cache_salt: self.encoding.cache_salt.clone(),
            reasoning,
            resume_points: turn_starts,
            images: images.iter().filter_map(|image| Some(loaded.images.as_ref()?.deferred(image))).collect(),
        };
        let located = |error| Error::from(error).moved(Field::Prompt, field).moved(Field::Images, image_field);
        sequence.check(loaded.engine.capabilities()).map_err(located)?;
        let plan = Plan {
            prompt: Arc::clone(&sequence.prompt),
            choices: self.choices,
            progress: self.progress,
            report_from: start.or(self.encoding.echo.then_some(0)),
            echo,
            text: StreamOptions { reply, ..self.text.clone() },
            end_tokens: self.end_tokens.clone(),
            stop_tokens: self.stop_tokens.clone(),
            grammars,
            cache_salt: self.encoding.cache_salt.clone(),
        };
        Ok((sequence, plan))
    }

    /// The token limit within the room that a prompt of `length` leaves.
    fn clamp(&self, length: usize, field: Field, loaded: &Loaded) -> Result<usize, Error> {
        let capabilities = loaded.engine.capabilities();
        let (limit, wanted) = (capabilities.max_sequence_tokens, self.max_tokens.unwrap_or(usize::MAX));
        if length + wanted.min(1) <= limit {
            return Ok(wanted.min(limit - length));
        }
        let (holder, remedy) = match limit < capabilities.context_length {
            true => ("the server's cache", "shorten it, or raise the server's `cache_memory_mb`"),
            false => ("the model's context", "shorten it"),
        };
        let problem =
            format!("has {length} tokens, but {holder} holds {limit} for prompt and reply together; {remedy}");
        Err(Error::too_long(field, problem))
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
