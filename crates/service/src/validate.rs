//! The one validation: a request becomes sequences that the engine can serve, or a refusal that names a field.

use std::sync::Arc;

use russet_chat::StreamOptions;
use russet_engine::{LogprobParams, PromptLogprobParams, Request as Sequence, SamplingParams};

use crate::error::{at_most, require};
use crate::images::{Gallery, Inspected};
use crate::params::Checked;
use crate::reply::Shape;
use crate::service::Loaded;
use crate::text::Encoded;
use crate::{Constraint, Error, Field, Prompt, Request, limits};

/// A request that can be served.
pub(crate) struct Validated {
    /// One for each choice, by prompt.
    pub(crate) sequences: Vec<Sequence>,
    /// The images of each sequence, until they are decoded.
    pub(crate) images: Vec<Vec<Arc<Inspected>>>,
    /// One for each prompt.
    pub(crate) plans: Vec<Plan>,
    /// What it counts towards [`limits::REPLY_VALUES`].
    pub(crate) reply_values: usize,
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

        let mut validated = Self { sequences: Vec::new(), images: Vec::new(), plans: Vec::new(), reply_values: 0 };
        let (mut tokens, mut reported) = (0, 0);
        for (index, (prompt, params)) in prompts.into_iter().zip(checked.iter().cycle()).enumerate() {
            let field = prompt.field();
            let located = |error: Error| if count > 1 { error.in_entry(index) } else { error };
            let encoded = loaded.encode(&prompt, &params.encoding, &mut gallery).map_err(located)?;
            validated.images.extend(std::iter::repeat_n(encoded.images.clone(), params.choices));
            let (sequence, plan) = params.apply(&prompt, encoded, loaded).map_err(located)?;
            tokens += plan.prompt.len();
            at_most(field, tokens, limits::TOKENS, "tokens in all")?;
            let ids = if params.repeats_prompt_ids { plan.prompt.len() } else { 0 };
            reported += plan.choices * (reported_values(&sequence, &plan, sequence.max_tokens) + ids);
            // Few replies fill the context, and room for that would keep most requests out.
            let expected = sequence.max_tokens.min(params.max_tokens.unwrap_or(limits::OPEN_ENDED_TOKENS));
            validated.reply_values += plan.choices * (reported_values(&sequence, &plan, expected) + ids);
            let field = match (&sequence.logprobs, plan.report_from) {
                (Some(_), _) => Field::Logprobs,
                (None, Some(_)) => Field::PromptLogprobs,
                (None, None) => Field::N,
            };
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

/// How many values one choice reports if it generates that many `tokens`.
fn reported_values(sequence: &Sequence, plan: &Plan, tokens: usize) -> usize {
    let width = |params: &LogprobParams| 1 + params.top + params.token_ids.len();
    let prompt_width = sequence.prompt_logprobs.as_ref().map_or(1, |prompt| width(&prompt.params));
    let prompt_positions = plan.report_from.map_or(0, |start| plan.prompt.len() - start);
    prompt_positions * prompt_width + tokens.max(1) * sequence.logprobs.as_ref().map_or(0, width)
}

impl Checked {
    /// The first choice of `prompt`, and what to do with the events of all.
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
