//! Replies. A chunk of a stream and a whole reply have one shape, and are written by the same code.

use std::borrow::Cow;

use russet_service::{Completion, Finish, FinishReason, Passage, Service, Usage};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Api;
use super::extras::{Extras, WireCall};
use super::logprobs::{ChoiceLogprobs, PromptLogprobs, Speller};
use super::request::Format;
use super::usage::{Timings, WireUsage};
use crate::reply::{PromptProgress, unix_seconds};

/// A completion, a chat completion, or a chunk of either.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Reply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<WireUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_progress: Option<PromptProgress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(flatten)]
    prompt: PromptReport<'a>,
}

#[derive(Serialize, JsonSchema)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<ChoiceLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    /// The stop string or stop token. Present, though perhaps null, once the choice has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptReport<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Text(Cow<'a, str>),
    Message {
        role: &'static str,
        content: Option<&'a str>,
        refusal: (),
        #[serde(flatten)]
        extras: Extras<'a>,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: Option<&'a str>,
        #[serde(flatten)]
        extras: Extras<'a>,
    },
}

/// vLLM's fields about the prompt: in each choice of a completion, at the top level of a chat.
#[derive(Default, Serialize, JsonSchema)]
struct PromptReport<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

/// Some or all of one choice.
#[derive(Clone, Copy, Default)]
pub struct Piece<'a, 'c> {
    pub index: usize,
    pub prompt_token_ids: &'a [u32],
    pub prompt: Option<&'a Passage>,
    pub output: Option<&'a Passage>,
    pub reasoning: &'a str,
    pub calls: &'c [WireCall<'a>],
    pub finish: Option<&'a Finish>,
}

/// What the earlier pieces of a choice have said.
#[derive(Clone, Default)]
pub struct Cursor {
    pub started: bool,
    characters: usize,
}

/// Writes the replies to one request.
pub struct Writer {
    pub format: Format,
    service: Service,
    id: String,
    created: u64,
}

impl Writer {
    pub fn new(service: Service, format: Format, id: &str) -> Self {
        let prefix = if format.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        Self { format, service, id: format!("{prefix}-{id}"), created: unix_seconds() }
    }

    pub fn whole<'a>(&'a self, completion: &'a Completion) -> Reply<'a> {
        let mut reply = self.reply(Some(completion.usage));
        for (index, choice) in completion.choices.iter().enumerate() {
            let calls: Vec<_> = choice.tool_calls.iter().map(WireCall::whole).collect();
            let piece = Piece {
                index,
                prompt_token_ids: &choice.prompt_token_ids,
                prompt: choice.prompt.as_ref(),
                output: Some(&choice.output),
                reasoning: &choice.reasoning,
                calls: &calls,
                finish: Some(&choice.finish),
            };
            self.add(&mut reply, piece, &mut Cursor::default());
        }
        reply
    }

    /// A reply with no choices yet.
    pub fn reply(&self, usage: Option<Usage>) -> Reply<'_> {
        Reply {
            id: &self.id,
            object: match (self.format.api, self.format.stream) {
                (Api::Chat, true) => "chat.completion.chunk",
                (Api::Chat, false) => "chat.completion",
                (Api::Completions, _) => "text_completion",
            },
            created: self.created,
            model: &self.service.info().name,
            choices: Vec::new(),
            usage: usage.map(WireUsage::from),
            prompt_progress: None,
            timings: None,
            prompt: PromptReport::default(),
        }
    }

    pub fn add<'a>(&'a self, reply: &mut Reply<'a>, piece: Piece<'a, '_>, cursor: &mut Cursor) {
        let first = !std::mem::replace(&mut cursor.started, true);
        let (finish_reason, stop_reason) = piece.finish.map(|finish| reasons(&finish.reason)).unzip();
        let ids = || piece.output.iter().flat_map(|output| &output.tokens).map(|token| token.id).collect();
        let mut choice = Choice {
            index: piece.index,
            content: self.content(piece, first, reply.prompt_progress.is_some()),
            logprobs: self.logprobs(piece, cursor),
            finish_reason,
            stop_reason,
            token_ids: self.format.token_ids.then(ids),
            prompt: PromptReport::default(),
        };
        match (self.format.api, piece.index) {
            (Api::Completions, _) => choice.prompt = self.prompt_report(piece, first),
            (Api::Chat, 0) => reply.prompt = self.prompt_report(piece, first),
            (Api::Chat, _) => {}
        }
        if reply.timings.is_none() {
            reply.timings = piece.finish.map(Timings::from);
        }
        reply.choices.push(choice);
    }

    fn content<'a>(&self, piece: Piece<'a, '_>, first: bool, is_progress: bool) -> Content<'a> {
        let output = piece.output.map_or("", |output| &output.text);
        let extras = Extras::new(if self.format.reasoning { piece.reasoning } else { "" }, piece.calls);
        match (self.format.api, piece.prompt) {
            (Api::Completions, Some(prompt)) => Content::Text(format!("{}{output}", prompt.text).into()),
            (Api::Completions, None) => Content::Text(output.into()),
            // Client libraries concatenate deltas, roles included, so the role is sent once.
            (Api::Chat, _) if self.format.stream => {
                let content = (!is_progress && extras.is_empty()).then_some(output);
                Content::Delta { role: first.then_some("assistant"), content, extras }
            }
            (Api::Chat, _) => {
                let content = (!output.is_empty() || piece.calls.is_empty()).then_some(output);
                Content::Message { role: "assistant", content, refusal: (), extras }
            }
        }
    }

    fn logprobs(&self, piece: Piece, cursor: &mut Cursor) -> Option<ChoiceLogprobs<'_>> {
        let speller = self.speller(self.format.logprobs?);
        if self.format.api == Api::Chat {
            return Some(speller.chat(&piece.output?.tokens));
        }
        let passages = piece.prompt.filter(|_| self.format.echo).into_iter().chain(piece.output);
        let tokens = passages.flat_map(|passage| &passage.tokens);
        tokens.clone().next().map(|_| speller.completions(tokens, &mut cursor.characters))
    }

    fn prompt_report<'a>(&'a self, piece: Piece<'a, '_>, first: bool) -> PromptReport<'a> {
        let scored = self.format.prompt_logprobs.zip(piece.prompt);
        PromptReport {
            prompt_logprobs: scored.map(|(count, prompt)| self.speller(count).prompt(&prompt.tokens)),
            prompt_token_ids: (first && self.format.token_ids).then_some(piece.prompt_token_ids),
        }
    }

    fn speller(&self, count: usize) -> Speller<'_> {
        Speller { service: &self.service, tokens_as_ids: self.format.tokens_as_ids, count }
    }
}

/// OpenAI's `finish_reason` and vLLM's `stop_reason`.
fn reasons(reason: &FinishReason) -> (&'static str, Value) {
    match reason {
        FinishReason::EndToken(_) | FinishReason::Complete => ("stop", Value::Null),
        FinishReason::ToolCalls => ("tool_calls", Value::Null),
        FinishReason::StopToken(id) => ("stop", (*id).into()),
        FinishReason::StopString(text) => ("stop", text.as_str().into()),
        FinishReason::Length => ("length", Value::Null),
    }
}
