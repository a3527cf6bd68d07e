//! What one choice has said so far. Every event of a stream repeats all of it, so it is kept as JSON that only grows.

use std::borrow::Cow;

use russet_service::{Candidate, Finish, Logprobs, Passage, Service, Token};
use schemars::JsonSchema;
use serde::Serialize;

use super::request::PromptFormat;
use crate::written::Written;

/// `[logprob, token id, text]`.
type Triple<'a> = (Option<f32>, u32, Option<Cow<'a, str>>);
type Triples = Written<Vec<Triple<'static>>>;
/// Some tokens at each position; null at a prompt's first.
type Table = Written<Vec<Option<Vec<Triple<'static>>>>>;

#[derive(Default)]
pub struct Transcript {
    pub text: Written<String>,
    pub output_ids: Written<Vec<u32>>,
    pub logprobs: Option<MetaLogprobs>,
    pub finish: Option<Finish>,
    /// What names the tokens of the logprobs, if they are named.
    names: Names,
}

/// Each token is `[logprob, id, text]`.
#[derive(Default, Serialize, JsonSchema)]
pub struct MetaLogprobs {
    input_token_logprobs: Triples,
    output_token_logprobs: Triples,
    output_token_logprobs_length: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<Table>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Table>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_ids_logprobs: Option<Table>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_ids_logprobs: Option<Table>,
}

impl Transcript {
    pub fn new(wanted: &PromptFormat, names: Option<Service>) -> Self {
        let logprobs = wanted.logprobs.then(|| MetaLogprobs {
            input_top_logprobs: wanted.top.then(Table::default),
            output_top_logprobs: wanted.top.then(Table::default),
            input_token_ids_logprobs: wanted.requested.then(Table::default),
            output_token_ids_logprobs: wanted.requested.then(Table::default),
            ..MetaLogprobs::default()
        });
        Self { logprobs, names: Names(names), ..Self::default() }
    }

    pub fn add_prompt(&mut self, Passage { tokens, .. }: &Passage) {
        let Some(logprobs) = &mut self.logprobs else { return };
        logprobs.input_token_logprobs.extend(tokens.iter().map(|token| self.names.actual(token)));
        self.names.extend(&mut logprobs.input_top_logprobs, tokens, |at| &at.top);
        self.names.extend(&mut logprobs.input_token_ids_logprobs, tokens, |at| &at.requested);
    }

    pub fn add_output(&mut self, Passage { text, tokens }: &Passage) {
        self.text.push_str(text);
        self.output_ids.extend(tokens.iter().map(|token| token.id));
        let Some(logprobs) = &mut self.logprobs else { return };
        logprobs.output_token_logprobs_length += tokens.len();
        logprobs.output_token_logprobs.extend(tokens.iter().map(|token| self.names.actual(token)));
        self.names.extend(&mut logprobs.output_top_logprobs, tokens, |at| &at.top);
        self.names.extend(&mut logprobs.output_token_ids_logprobs, tokens, |at| &at.requested);
    }

    /// With no output, the chosen ids still have a row: that of the position after the prompt.
    pub fn finish(&mut self, finish: Finish) {
        if let Some(table) = self.logprobs.as_mut().and_then(|logprobs| logprobs.output_token_ids_logprobs.as_mut()) {
            table.extend((!finish.next_logprobs.is_empty()).then(|| self.names.row(&finish.next_logprobs)));
        }
        self.finish = Some(finish);
    }
}

#[derive(Default)]
struct Names(Option<Service>);

impl Names {
    fn extend(&self, table: &mut Option<Table>, tokens: &[Token], candidates: fn(&Logprobs) -> &[Candidate]) {
        if let Some(table) = table {
            table.extend(tokens.iter().map(|token| token.logprobs.as_ref().map(|at| self.row(candidates(at)))));
        }
    }

    fn row(&self, candidates: &[Candidate]) -> Vec<Triple<'_>> {
        candidates.iter().map(|candidate| self.triple(Some(candidate.logprob), candidate.id)).collect()
    }

    fn actual(&self, token: &Token) -> Triple<'_> {
        self.triple(token.logprobs.as_ref().map(|at| at.logprob), token.id)
    }

    fn triple(&self, logprob: Option<f32>, id: u32) -> Triple<'_> {
        (logprob, id, self.0.as_ref().map(|service| service.token_text(id)))
    }
}
