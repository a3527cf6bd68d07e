//! Alternating runs of a feature's requests and of their plain twins.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use russet_service::{Params, Prompt};
use serde::{Deserialize, Serialize};

use super::call::{Call, Route};
use super::catalog::Feature;
use super::input::{Input, ending_in};
use super::wire::{self, Api};
use crate::http::HttpClient;
use crate::median;
use crate::workload::{WORDS, words};

const SHORT_BYTES: usize = 120;
const LONG_TOKENS: usize = 8000;
/// For one request and for several: the tokens of a reply, and the runs of which a round is the median.
const ALONE: (usize, usize) = (32, 3);
const TOGETHER: (usize, usize) = (16, 1);
/// After a long prompt a step takes five times as long.
const LONG_REPLY_TOKENS: usize = 8;
/// For a feature that [reads](Feature::reads): the new items of all clients, the tokens of each, and the new tokens
/// that they all follow.
const ITEMS: usize = 64;
const ITEM_TOKENS: usize = 4;
const LEAD_TOKENS: usize = 4;

/// One line of output.
#[derive(Debug, Serialize)]
pub struct Report {
    /// Sequences at once.
    clients: usize,
    /// The tokens that every prompt starts with.
    shared_tokens: usize,
    /// Prompt tokens that the cache cannot supply, and how many of them the feature needs logits for.
    new_tokens: usize,
    scored_tokens: usize,
    output_tokens: usize,
    /// For each round.
    seconds: Vec<f64>,
    plain_seconds: Vec<f64>,
    ratios: Vec<f64>,
}

/// A feature on a route, and the server that answers the plain request.
pub struct Comparison<'a> {
    feature: Feature,
    long: bool,
    route: &'a Route<'a>,
    plain: Route<'a>,
    tokenizer: &'a HttpClient,
    prompt: Prompt,
    tokens: Vec<u32>,
}

impl<'a> Comparison<'a> {
    pub fn new(feature: Feature, long: bool, route: &'a Route<'a>, plain: &'a HttpClient) -> Result<Self> {
        let (input, mut bytes) = (feature.input(), SHORT_BYTES);
        // Pictures make a prompt long by themselves.
        if long && input != Input::Pictures {
            let length = |bytes| tokenize(plain, &input.prompt(long, bytes)).map(|ids| ids.len());
            let (least, most) = (length(LONG_TOKENS / 4)?, length(LONG_TOKENS * 4)?);
            bytes = LONG_TOKENS / 4 + LONG_TOKENS.saturating_sub(least) * (LONG_TOKENS * 15 / 4) / (most - least);
        }
        let mut prompt = input.prompt(long, bytes);
        feature.adapt(&mut prompt);
        let tokens = tokenize(plain, &prompt)?;
        Ok(Self {
            feature,
            long,
            route,
            plain: Route::Http(plain.clone(), Api::Openai),
            tokenizer: plain,
            prompt,
            tokens,
        })
    }

    /// Alternates the two sides, after a run that fills the caches.
    pub fn run(&self, clients: usize, rounds: usize, random: &mut Rng) -> Result<Report> {
        let feature = self.feature;
        let clients = clients.next_multiple_of(feature.choices());
        let (tokens, runs) = if clients == feature.choices() { ALONE } else { TOGETHER };
        let tokens = if self.long { LONG_REPLY_TOKENS } else { tokens };
        let (tokens, items) = if feature.reads() { (1, ITEMS.div_ceil(clients)) } else { (tokens, 0) };
        let mut endings = self.endings(clients, items, random)?;
        self.time(&endings, 1, true, random)?;
        let mut pairs = Vec::new();
        for run in 0..rounds * runs {
            if feature.reads() {
                endings = self.endings(clients, items, random)?;
            }
            pairs.push(self.time(&endings, tokens, run % 2 == 1, random)?);
        }
        let by_round = |figure: fn(&(f64, f64)) -> f64| {
            pairs.chunks(runs).map(|round| (median(round.iter().map(figure)) * 1e4).round() / 1e4).collect()
        };
        Ok(Report {
            clients,
            shared_tokens: self.tokens.len(),
            new_tokens: clients * items * ITEM_TOKENS,
            scored_tokens: clients * items * if feature == Feature::Score { 1 } else { ITEM_TOKENS },
            output_tokens: clients * tokens,
            seconds: by_round(|pair| pair.0),
            plain_seconds: by_round(|pair| pair.1),
            ratios: by_round(|pair| pair.0 / pair.1),
        })
    }

    /// The seconds with the feature, and without. Fails unless both sides did the same work.
    fn time(&self, endings: &[Ending], tokens: usize, feature_first: bool, random: &mut Rng) -> Result<(f64, f64)> {
        let (calls, plain_calls) = self.calls(endings, tokens, random);
        let expected = plain_calls.len() * tokens;
        let ((seconds, own), (plain_seconds, plain)) = if feature_first {
            (self.route.time(calls)?, self.plain.time(plain_calls)?)
        } else {
            let plain = self.plain.time(plain_calls)?;
            (self.route.time(calls)?, plain)
        };
        let is_equal = (own.prompt * self.feature.choices(), own.output) == (plain.prompt, plain.output);
        ensure!(
            plain.output == expected && (is_equal || self.feature == Feature::Score),
            "asked for {expected} tokens; the server counted {own:?} with the feature, and {plain:?} without"
        );
        Ok((seconds, plain_seconds))
    }

    /// What each request adds to the shared prompt.
    fn endings(&self, clients: usize, items: usize, random: &mut Rng) -> Result<Vec<Ending>> {
        // New text must differ between the sides and the rounds, or the cache would have it.
        let [own_lead, plain_lead] = [(); 2].map(|()| words(random, LEAD_TOKENS));
        let ending = |client: usize| {
            let items: Vec<_> = (client * items..(client + 1) * items).map(|index| item(index, random)).collect();
            let lead = |new: &String| if items.is_empty() { format!(" {client}.") } else { new.clone() };
            let mut plain = tokenize(self.tokenizer, &ending_in(&self.prompt, &(lead(&plain_lead) + &items.concat())))?;
            if self.feature.input() == Input::Pictures {
                // An image's tokens cannot be sent without it, so as many others stand in.
                let shared = plain.iter().zip(&self.tokens).take_while(|(own, shared)| own == shared).count();
                plain[..shared].iter_mut().zip(100..).for_each(|(token, other)| *token = other);
            }
            Ok(Ending { lead: lead(&own_lead), items, plain })
        };
        (0..clients / self.feature.choices()).map(ending).collect()
    }

    /// One round's calls with the feature, and the plain ones.
    fn calls(&self, endings: &[Ending], tokens: usize, random: &mut Rng) -> (Vec<Call>, Vec<Call>) {
        let params = self.feature.params(self.tokens.len() + LEAD_TOKENS, random);
        let mut generate = |prompt, params, stream| {
            let (max_tokens, seed) = (Some(tokens as i64), Some(random.u32(..).into()));
            let params = Params { max_tokens, seed, temperature: Some(1.0), ignore_eos: true, ..params };
            Call::Generate { prompt, params: Box::new(params), stream }
        };
        let (mut calls, mut plain_calls) = (Vec::new(), Vec::new());
        for Ending { lead, items, plain } in endings {
            calls.push(match (self.feature, &self.prompt) {
                (Feature::Score, Prompt::Text(query)) => {
                    Call::Score { query: format!("{query}{lead}"), items: items.clone() }
                }
                (feature, prompt) => {
                    let prompt = ending_in(prompt, &format!("{lead}{}", items.concat()));
                    generate(prompt, params.clone(), feature != Feature::Unstreamed)
                }
            });
            let twins = 0..self.feature.choices();
            plain_calls.extend(twins.map(|_| generate(Prompt::Tokens(plain.clone()), Params::default(), true)));
        }
        (calls, plain_calls)
    }
}

struct Ending {
    lead: String,
    items: Vec<String>,
    /// The whole prompt of the plain request.
    plain: Vec<u32>,
}

/// Random words, the first of which no other item starts with.
fn item(index: usize, random: &mut Rng) -> String {
    let (initial, rest) = WORDS[index % WORDS.len()].split_at(1);
    let initial = if index < WORDS.len() { initial.into() } else { initial.to_uppercase() };
    format!(" {initial}{rest}{}", words(random, ITEM_TOKENS - 1))
}

fn tokenize(server: &HttpClient, prompt: &Prompt) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Tokenized {
        tokens: Vec<u32>,
    }
    let reply = server.exchange("/tokenize", &wire::prompt_fields(prompt).to_string())?;
    Ok(serde_json::from_slice::<Tokenized>(&reply).context("/tokenize did not answer with tokens")?.tokens)
}
