//! Label probabilities, as a generation of no tokens.

use std::collections::HashSet;

use russet_engine::check_tokens;

use crate::error::{at_most, require};
use crate::params::check_salt;
use crate::size::Size;
use crate::{
    Completion, Error, Field, Generation, Params, Prompt, Request, RequestLog, ScoreRequest, Service, Usage, limits,
};

/// The answer to a [`ScoreRequest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// `[item][label]`: probabilities, normalised over the labels if that was asked for.
    pub scores: Vec<Vec<f64>>,
    /// `[item][label]`: logprobs over the whole vocabulary.
    pub logprobs: Vec<Vec<f32>>,
    /// The sum over items.
    pub usage: Usage,
}

/// An admitted [`ScoreRequest`]. Dropping it cancels the request.
pub struct Scoring {
    /// `None` if there are no items.
    generation: Option<Generation>,
    temperature: Option<f64>,
}

impl Scoring {
    /// Waits for the scores.
    pub async fn complete(self) -> Result<Scores, Error> {
        let Self { generation: Some(generation), temperature } = self else { return Ok(Scores::default()) };
        let Completion { choices, usage } = generation.complete().await?;
        let rows = choices.iter().map(|choice| choice.finish.next_logprobs.iter().map(|label| label.logprob).collect());
        let logprobs: Vec<Vec<f32>> = rows.collect();
        Ok(Scores { scores: logprobs.iter().map(|row| probabilities(row, temperature)).collect(), logprobs, usage })
    }
}

impl Service {
    /// How likely each label is to follow each item's sequence. What the sequences share is computed once.
    pub async fn score(&self, request: ScoreRequest) -> Result<Scores, Error> {
        self.start_scoring(request).await?.complete().await
    }

    /// The first half of [`score`](Self::score), which validates and admits the request.
    pub async fn start_scoring(&self, request: ScoreRequest) -> Result<Scoring, Error> {
        let log = RequestLog::current();
        log.conclude(self.admit_scoring(request, &log).await)
    }

    async fn admit_scoring(&self, request: ScoreRequest, log: &RequestLog) -> Result<Scoring, Error> {
        let temperature = softmax_temperature(&request)?;
        if request.items.is_empty() {
            check_labels(&request, self.info().vocab_size)?;
            return Ok(Scoring { generation: None, temperature });
        }
        let size = Size::of(&request.items).each_joined_with(Size::of(&request.query));
        let admitted = self.admit(log, size, request.timeout, |loaded| {
            check_labels(&request, loaded.info.vocab_size)?;
            check_salt(request.cache_salt.as_deref())?;
            generation(request)
        });
        let generation = admitted.await.map_err(|error| error.moved(Field::Prompt, Field::Items))?;
        Ok(Scoring { generation: Some(generation), temperature })
    }
}

/// The temperature, if scores are normalised.
fn softmax_temperature(request: &ScoreRequest) -> Result<Option<f64>, Error> {
    let temperature = request.temperature.unwrap_or(1.0);
    require(temperature > 0.0, Field::Temperature, || format!("must be more than zero, not {temperature}"))?;
    require(request.apply_softmax || temperature == 1.0, Field::Temperature, || {
        "only applies to normalised scores; set `apply_softmax`, or leave it out".into()
    })?;
    Ok(request.apply_softmax.then_some(temperature))
}

fn check_labels(request: &ScoreRequest, vocab_size: usize) -> Result<(), Error> {
    let (field, lists, items) = (Field::LabelTokenIds, &request.label_token_ids, request.items.len());
    let empty = || "is missing or empty; send the ids of the tokens to score".into();
    require(!lists.is_empty() && lists.iter().all(|labels| !labels.is_empty()), field, empty)?;
    require(lists.len() == 1 || lists.len() == items, field, || {
        format!("has {} lists for {items} items; send one for all, or one for each", lists.len())
    })?;
    lists.iter().try_for_each(|labels| {
        at_most(field, labels.len(), limits::TOKEN_LIST, "token ids")?;
        check_tokens(field.name(), labels, vocab_size)?;
        let mut seen = HashSet::new();
        let repeated = labels.iter().find(|&&label| !seen.insert(label));
        repeated.map_or(Ok(()), |label| Err(Error::invalid(field, format!("holds {label} twice; list each id once"))))
    })
}

fn generation(request: ScoreRequest) -> Result<Request, Error> {
    let ScoreRequest { query, items, label_token_ids, item_first, cache_salt, timeout, .. } = request;
    let (query, query_images) = query.map(Prompt::split).unzip();
    let query_images = query_images.unwrap_or_default();
    let prompts = items.into_iter().map(Prompt::split).map(|(item, images)| {
        let joined = match (&query, item) {
            (None, item @ (Prompt::Text(_) | Prompt::Tokens(_))) => item,
            (Some(Prompt::Text(query)), Prompt::Text(item)) => {
                Prompt::Text(if item_first { item + query } else { query.clone() + &item })
            }
            (Some(Prompt::Tokens(query)), Prompt::Tokens(item)) => Prompt::Tokens(join(query, &item, item_first)),
            _ => {
                let problem = "must be of the query's kind; send both as text, or both as token ids";
                return Err(Error::invalid(Field::Items, problem));
            }
        };
        Ok(joined.with_images(join(&query_images, &images, item_first)))
    });
    let params = label_token_ids.into_iter().map(|logprob_token_ids| Params {
        max_tokens: Some(0),
        logprobs: Some(0),
        logprob_token_ids,
        cache_salt: cache_salt.clone(),
        ..Params::default()
    });
    Ok(Request { prompts: prompts.collect::<Result<_, _>>()?, params: params.collect(), timeout, id: None })
}

fn join<T: Clone>(query: &[T], item: &[T], item_first: bool) -> Vec<T> {
    if item_first { [item, query] } else { [query, item] }.concat()
}

fn probabilities(logprobs: &[f32], temperature: Option<f64>) -> Vec<f64> {
    let logprobs = logprobs.iter().map(|&logprob| f64::from(logprob));
    let Some(temperature) = temperature else { return logprobs.map(f64::exp).collect() };
    let best = logprobs.clone().fold(f64::MIN, f64::max);
    let weights = logprobs.map(|logprob| ((logprob - best) / temperature).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}
