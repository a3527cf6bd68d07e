//! A reply as a sequence of blocks, which is how the Messages and Responses APIs both report it.

use axum::response::Response;
use futures_util::StreamExt;
use russet_service::{Event, EventKind, Finish, FinishReason, Generation, Progress, Usage};

use crate::error::{ApiError, Result};
use crate::sse::{self, Encoder, Frames};

#[derive(PartialEq, Eq)]
pub enum Kind {
    Text,
    Reasoning,
    Call { id: String, name: String },
}

/// A run of one kind of output.
pub struct Block {
    pub index: usize,
    pub kind: Kind,
    /// Its text, or a call's arguments, so far.
    pub text: String,
}

/// One API's spelling of blocks. At most one is open at a time.
pub trait Protocol: Send + 'static {
    /// Comes before all else.
    fn start(&mut self, usage: Usage, frames: &mut Frames);

    /// Shows that the request is alive, perhaps with the progress of its prefill.
    fn pulse(&mut self, open: Option<&Block>, progress: Option<Progress>, frames: &mut Frames);

    fn open(&mut self, block: &Block, frames: &mut Frames);

    fn grow(&mut self, block: &Block, text: &str, frames: &mut Frames);

    /// `cut` says that the token limit ended the block.
    fn close(&mut self, block: Block, cut: bool, frames: &mut Frames);

    fn finish(&mut self, finish: Finish, frames: &mut Frames);

    fn fail(&mut self, error: &ApiError, frames: &mut Frames);

    /// What the events add up to, once they have finished.
    fn whole(&self) -> Response;
}

/// Answers with a generation of one choice. The unstreamed reply is what the stream adds up to.
pub async fn respond(mut generation: Generation, protocol: impl Protocol, stream: bool) -> Result<Response> {
    let mut blocks = Blocks { protocol, started: false, opened: 0, current: None };
    if stream {
        return Ok(sse::respond(generation, blocks));
    }
    while let Some(event) = generation.next().await {
        blocks.event(&generation, event?, &mut Frames::unread());
    }
    Ok(blocks.protocol.whole())
}

struct Blocks<P> {
    protocol: P,
    started: bool,
    opened: usize,
    current: Option<Block>,
}

impl<P: Protocol> Blocks<P> {
    /// Waits for the first event or heartbeat, by when the use of the cache is usually known.
    fn start(&mut self, generation: &Generation, frames: &mut Frames) {
        if !std::mem::replace(&mut self.started, true) {
            self.protocol.start(generation.usage(), frames);
        }
    }

    fn enter(&mut self, kind: Kind, frames: &mut Frames) {
        if self.current.as_ref().is_none_or(|block| block.kind != kind) {
            self.close(false, frames);
            let block = self.current.insert(Block { index: self.opened, kind, text: String::new() });
            self.opened += 1;
            self.protocol.open(block, frames);
        }
    }

    fn grow(&mut self, text: &str, frames: &mut Frames) {
        if let Some(block) = &mut self.current {
            block.text.push_str(text);
            self.protocol.grow(block, text, frames);
        }
    }

    fn close(&mut self, cut: bool, frames: &mut Frames) {
        if let Some(block) = self.current.take() {
            self.protocol.close(block, cut, frames);
        }
    }
}

impl<P: Protocol> Encoder for Blocks<P> {
    const LAST_LINE: &str = "";

    fn event(&mut self, generation: &Generation, event: Event, frames: &mut Frames) {
        self.start(generation, frames);
        match event.kind {
            EventKind::Progress(progress) => self.protocol.pulse(self.current.as_ref(), Some(progress), frames),
            EventKind::Delta(delta) if !delta.text.is_empty() => {
                self.enter(Kind::Text, frames);
                self.grow(&delta.text, frames);
            }
            EventKind::Delta(_) | EventKind::Prompt(_) => {}
            EventKind::Reasoning(text) => {
                self.enter(Kind::Reasoning, frames);
                self.grow(&text, frames);
            }
            EventKind::Call { id, name, .. } => self.enter(Kind::Call { id, name }, frames),
            EventKind::Arguments { text, .. } => self.grow(&text, frames),
            EventKind::Finish(finish) => {
                self.close(finish.reason == FinishReason::Length, frames);
                self.protocol.finish(finish, frames);
            }
        }
    }

    fn heartbeat(&mut self, generation: &Generation, frames: &mut Frames) {
        self.start(generation, frames);
        self.protocol.pulse(self.current.as_ref(), None, frames);
    }

    fn flush(&mut self, _: &Generation, _: bool, _: &mut Frames) {}

    fn fail(&mut self, generation: &Generation, error: &ApiError, frames: &mut Frames) {
        self.start(generation, frames);
        self.protocol.fail(error, frames);
    }
}
