//! The response object of `/generate`: everything known so far about one choice.

use std::time::Instant;

use axum::response::Response;
use russet_service::{Completion, Finish, FinishReason, Generation, Service, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::request::Format;
use super::transcript::{MetaLogprobs, Transcript};
use crate::reply::{self, PromptProgress};
use crate::written::Written;

/// One choice. In a stream, everything that it has said so far.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Generated")]
pub struct Reply<'a> {
    text: &'a Written<String>,
    output_ids: &'a Written<Vec<u32>>,
    meta_info: MetaInfo<'a>,
    /// Which choice an event is about, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_progress: Option<PromptProgress>,
}

/// A list for a batch or for several choices.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum Whole<'a> {
    One(&'a Reply<'a>),
    Many(&'a [Reply<'a>]),
}

#[derive(Serialize, JsonSchema)]
struct MetaInfo<'a> {
    id: &'a str,
    finish_reason: Option<Ending>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    reasoning_tokens: usize,
    num_retractions: usize,
    weight_version: &'static str,
    e2e_latency: f64,
    #[serde(flatten)]
    speculation: MetaSpeculation,
    #[serde(flatten)]
    logprobs: Option<&'a MetaLogprobs>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Ending {
    Stop {
        /// The token id or the string, if one ended the output.
        matched: Value,
    },
    Length {
        length: usize,
    },
}

impl From<&Finish> for Ending {
    fn from(finish: &Finish) -> Self {
        match &finish.reason {
            FinishReason::EndToken(id) | FinishReason::StopToken(id) => Self::Stop { matched: (*id).into() },
            FinishReason::StopString(text) => Self::Stop { matched: text.as_str().into() },
            FinishReason::Complete | FinishReason::ToolCalls => Self::Stop { matched: Value::Null },
            FinishReason::Length => Self::Length { length: finish.usage.completion_tokens },
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct MetaSpeculation {
    spec_num_proposed_drafts: usize,
    spec_num_correct_drafts: usize,
    spec_accept_rate: f64,
    /// `completion_tokens / spec_verify_ct`.
    spec_accept_length: f64,
    /// The steps after the prefill, each of which gives one token that was not a draft.
    spec_verify_ct: usize,
}

impl From<Usage> for MetaSpeculation {
    fn from(Usage { completion_tokens, drafted_tokens, accepted_tokens, .. }: Usage) -> Self {
        let ratio = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        let decoded = completion_tokens.saturating_sub(1);
        let steps = decoded.saturating_sub(accepted_tokens).max(usize::from(decoded > 0));
        Self {
            spec_num_proposed_drafts: drafted_tokens,
            spec_num_correct_drafts: accepted_tokens,
            spec_accept_rate: ratio(accepted_tokens, drafted_tokens),
            spec_accept_length: if steps == 0 { 0.0 } else { ratio(completion_tokens, steps) },
            spec_verify_ct: steps,
        }
    }
}

/// Writes the replies to one request.
pub struct Writer {
    /// One for each choice.
    pub transcripts: Vec<Transcript>,
    ids: Vec<String>,
    is_list: bool,
    stream: bool,
    admitted: Instant,
}

impl Writer {
    pub fn new(service: Service, format: Format, generation: &Generation) -> Self {
        let is_list = format.batch || generation.choices() > 1;
        let start = |choice| {
            let wanted = &format.prompts[generation.prompt_index(choice)];
            let own_id = || if is_list { format!("{}-{choice}", generation.id()) } else { generation.id().into() };
            let names = format.token_text.then(|| service.clone());
            (Transcript::new(wanted, names), wanted.id.clone().unwrap_or_else(own_id))
        };
        let (transcripts, ids) = (0..generation.choices()).map(start).unzip();
        Self { transcripts, ids, is_list, stream: format.stream, admitted: Instant::now() }
    }

    pub fn whole(mut self, completion: &Completion) -> Response {
        for (transcript, choice) in self.transcripts.iter_mut().zip(&completion.choices) {
            choice.prompt.iter().for_each(|prompt| transcript.add_prompt(prompt));
            transcript.add_output(&choice.output);
            transcript.finish(choice.finish.clone());
        }
        let choices = completion.choices.iter().enumerate();
        let replies: Vec<_> = choices.map(|(index, choice)| self.reply(index, choice.finish.usage)).collect();
        reply::json(&if self.is_list { Whole::Many(&replies) } else { Whole::One(&replies[0]) })
    }

    pub fn reply(&self, index: usize, usage: Usage) -> Reply<'_> {
        let Transcript { text, output_ids, logprobs, finish, .. } = &self.transcripts[index];
        Reply {
            text,
            output_ids,
            meta_info: MetaInfo {
                id: &self.ids[index],
                finish_reason: finish.as_ref().map(Ending::from),
                prompt_tokens: usage.prompt_tokens,
                completion_tokens: usage.completion_tokens,
                cached_tokens: usage.cached_tokens,
                reasoning_tokens: 0,
                num_retractions: finish.as_ref().map_or(0, |finish| finish.preemptions),
                weight_version: "default",
                e2e_latency: self.admitted.elapsed().as_secs_f64(),
                speculation: usage.into(),
                logprobs: logprobs.as_ref(),
            },
            index: (self.stream && self.is_list).then_some(index),
            prompt_progress: None,
        }
    }
}
