//! Blocks as Anthropic's events, and the message that they add up to.

use axum::response::Response;
use russet_service::{Finish, FinishReason, ModelInfo, Progress, Usage};
use serde_json::{Map, Value};

use super::SIGNATURE;
use super::wire::{BlockDelta, Event, MessageUsage, OutputBlock, Reply, Stop};
use crate::blocks::{Block, Kind, Protocol};
use crate::error::ApiError;
use crate::reply;
use crate::sse::Frames;

pub struct Events {
    /// The message so far. Its content is the blocks that are closed.
    message: Reply,
    context_length: usize,
    shows_thinking: bool,
}

impl Events {
    pub fn new(info: &ModelInfo, id: &str, shows_thinking: bool) -> Self {
        let message = Reply {
            id: format!("msg_{id}"),
            kind: "message",
            role: "assistant",
            model: info.name.clone(),
            content: Vec::new(),
            stop: Stop::default(),
            usage: MessageUsage::default(),
        };
        Self { message, context_length: info.context_length, shows_thinking }
    }
}

/// An input must be an object. Arguments that are none, as those of a cut call, are kept whole rather than patched.
fn input(arguments: String) -> Map<String, Value> {
    serde_json::from_str(&arguments).unwrap_or_else(|_| Map::from_iter([("INVALID_JSON".into(), arguments.into())]))
}

impl Protocol for Events {
    fn start(&mut self, usage: Usage, frames: &mut Frames) {
        self.message.usage = usage.into();
        frames.push_named(&Event::MessageStart { message: &self.message });
    }

    fn pulse(&mut self, _: Option<&Block>, progress: Option<Progress>, frames: &mut Frames) {
        frames.push_named(&Event::Ping { prompt_progress: progress.map(Into::into) });
    }

    fn open(&mut self, block: &Block, frames: &mut Frames) {
        let content_block = match &block.kind {
            Kind::Text => OutputBlock::Text { text: String::new() },
            Kind::Reasoning => OutputBlock::Thinking { thinking: String::new(), signature: String::new() },
            Kind::Call { id, name } => OutputBlock::ToolUse { id: id.clone(), name: name.clone(), input: Map::new() },
        };
        frames.push_named(&Event::ContentBlockStart { index: block.index, content_block });
    }

    fn grow(&mut self, block: &Block, text: &str, frames: &mut Frames) {
        let delta = match block.kind {
            Kind::Text => BlockDelta::Text { text },
            Kind::Reasoning if !self.shows_thinking => return,
            Kind::Reasoning => BlockDelta::Thinking { thinking: text },
            Kind::Call { .. } => BlockDelta::Input { partial_json: text },
        };
        frames.push_named(&Event::ContentBlockDelta { index: block.index, delta });
    }

    fn close(&mut self, Block { index, kind, text }: Block, _cut: bool, frames: &mut Frames) {
        self.message.content.push(match kind {
            Kind::Text => OutputBlock::Text { text },
            Kind::Reasoning => {
                let (thinking, hidden) =
                    if self.shows_thinking { (text, String::new()) } else { (String::new(), text) };
                let signature = format!("{SIGNATURE}{hidden}");
                let delta = BlockDelta::Signature { signature: &signature };
                frames.push_named(&Event::ContentBlockDelta { index, delta });
                OutputBlock::Thinking { thinking, signature }
            }
            Kind::Call { id, name } => OutputBlock::ToolUse { id, name, input: input(text) },
        });
        frames.push_named(&Event::ContentBlockStop { index });
    }

    fn finish(&mut self, Finish { reason, usage, .. }: Finish, frames: &mut Frames) {
        let (reason, stop_sequence) = match reason {
            FinishReason::EndToken(_) | FinishReason::StopToken(_) | FinishReason::Complete => ("end_turn", None),
            FinishReason::ToolCalls => ("tool_use", None),
            FinishReason::StopString(text) => ("stop_sequence", Some(text)),
            FinishReason::Length if usage.total_tokens() < self.context_length => ("max_tokens", None),
            FinishReason::Length => ("model_context_window_exceeded", None),
        };
        self.message.stop = Stop { stop_reason: Some(reason), stop_sequence };
        self.message.usage = usage.into();
        frames.push_named(&Event::MessageDelta { delta: &self.message.stop, usage: &self.message.usage });
        frames.push_named(&Event::MessageStop);
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        frames.push_named(&Event::Error { error: error.anthropic() });
    }

    fn whole(&self) -> Response {
        reply::json(&self.message)
    }
}
