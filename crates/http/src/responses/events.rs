//! Blocks as output items and their events, and the response that they add up to.

use axum::response::Response;
use russet_service::{Finish, FinishReason, Progress, Usage};

use super::echo::Echo;
use super::freeform::Input;
use super::request::Format;
use super::tools::Offered;
use super::wire::{
    Callee, Event, IncompleteDetails, ItemContent, News, OutputItem, OutputPart, Place, Reply, ResponseError, State,
    Status,
};
use crate::blocks::{Block, Kind, Protocol};
use crate::error::ApiError;
use crate::reply::{self, unix_seconds};
use crate::sse::Frames;

pub struct Events {
    /// Its `output` holds the items that are done.
    state: State,
    echo: Echo,
    brief_echo: Echo,
    offered: Offered,
    /// What the ids of the items share.
    stem: String,
    /// The id of the open item, and its input if it is a call of a custom tool.
    item_id: String,
    input: Option<Input>,
    sent: Counter,
}

/// Numbers the events.
struct Counter(usize);

impl Counter {
    fn send(&mut self, news: News, place: Option<Place>, frames: &mut Frames) {
        frames.push_named(&Event { news, sequence_number: self.0, place });
        self.0 += 1;
    }
}

fn of_item(block: &Block) -> Option<Place<'static>> {
    Some(Place { output_index: block.index, item_id: None, content_index: None })
}

fn within_item<'a>(block: &Block, item_id: &'a str) -> Option<Place<'a>> {
    let content_index = (!matches!(block.kind, Kind::Call { .. })).then_some(0);
    Some(Place { output_index: block.index, item_id: Some(item_id), content_index })
}

impl OutputItem {
    /// The content of an item that is no call.
    fn parts(&mut self) -> Option<&mut Vec<OutputPart>> {
        match &mut self.content {
            ItemContent::Message { content, .. } | ItemContent::Reasoning { content, .. } => Some(content),
            ItemContent::FunctionCall { .. } | ItemContent::CustomToolCall { .. } => None,
        }
    }
}

impl Events {
    pub fn new(model: &str, id: &str, Format { echo, offered, .. }: Format) -> Self {
        let state = State {
            id: format!("resp_{id}"),
            object: "response",
            created_at: unix_seconds(),
            model: model.into(),
            truncation: "disabled",
            ..State::default()
        };
        // A client may give several requests one id, and items must differ throughout a conversation.
        let stem = format!("{:032x}", fastrand::u128(..));
        let (brief_echo, item_id) = (echo.brief(), String::new());
        Self { state, echo, brief_echo, offered, stem, item_id, input: None, sent: Counter(0) }
    }

    /// The open block as it stands.
    fn item(&self, block: &Block, status: Status) -> OutputItem {
        let text = self.input.as_ref().map_or(&block.text, |input| &input.text).clone();
        let content = match &block.kind {
            Kind::Text => {
                let part = OutputPart::OutputText { text, annotations: [], logprobs: [] };
                ItemContent::Message { role: "assistant", content: vec![part] }
            }
            Kind::Reasoning => {
                ItemContent::Reasoning { summary: [], content: vec![OutputPart::ReasoningText { text }] }
            }
            Kind::Call { id, name } => {
                let offer = self.offered.get(name);
                let callee = Callee {
                    call_id: id.clone(),
                    name: offer.map_or(name, |offer| &offer.name).clone(),
                    namespace: offer.and_then(|offer| offer.namespace.clone()),
                };
                match self.input {
                    Some(_) => ItemContent::CustomToolCall { callee, input: text },
                    None => ItemContent::FunctionCall { callee, arguments: text },
                }
            }
        };
        OutputItem { content, id: self.item_id.clone(), status }
    }

    /// Sends the last event, which is named after the response's status.
    fn end(&mut self, status: Status, frames: &mut Frames) {
        self.state.status = status;
        let response = Reply { state: &self.state, echo: &self.echo };
        let news = match status {
            Status::Failed => News::Failed { response },
            Status::Incomplete => News::Incomplete { response },
            _ => News::Completed { response },
        };
        self.sent.send(news, None, frames);
    }
}

impl Protocol for Events {
    fn start(&mut self, _: Usage, frames: &mut Frames) {
        self.sent.send(News::Created { response: Reply { state: &self.state, echo: &self.echo } }, None, frames);
        self.pulse(None, None, frames);
    }

    /// Some clients take this response for theirs, and then look for the open item in it.
    fn pulse(&mut self, open: Option<&Block>, progress: Option<Progress>, frames: &mut Frames) {
        let done = self.state.output.len();
        self.state.output.extend(open.map(|block| self.item(block, Status::InProgress)));
        let response = Reply { state: &self.state, echo: &self.brief_echo };
        self.sent.send(News::InProgress { response, prompt_progress: progress.map(Into::into) }, None, frames);
        self.state.output.truncate(done);
    }

    fn open(&mut self, block: &Block, frames: &mut Frames) {
        let (prefix, input) = match &block.kind {
            Kind::Text => ("msg", None),
            Kind::Reasoning => ("rs", None),
            Kind::Call { name, .. } if self.offered.get(name).is_some_and(|offer| offer.is_freeform) => {
                ("ctc", Some(Input::default()))
            }
            Kind::Call { .. } => ("fc", None),
        };
        (self.item_id, self.input) = (format!("{prefix}_{}{}", self.stem, block.index), input);
        let mut item = self.item(block, Status::InProgress);
        let part = item.parts().and_then(Vec::pop);
        self.sent.send(News::ItemAdded { item: &item }, of_item(block), frames);
        if let Some(part) = &part {
            self.sent.send(News::PartAdded { part }, within_item(block, &self.item_id), frames);
        }
    }

    fn grow(&mut self, block: &Block, delta: &str, frames: &mut Frames) {
        let news = match (&block.kind, self.input.as_mut().map(|input| input.advance(&block.text))) {
            (_, Some("")) => return,
            (_, Some(delta)) => News::InputDelta { delta },
            (Kind::Text, _) => News::TextDelta { delta, logprobs: [] },
            (Kind::Reasoning, _) => News::ReasoningDelta { delta },
            (Kind::Call { .. }, _) => News::ArgumentsDelta { delta },
        };
        self.sent.send(news, within_item(block, &self.item_id), frames);
    }

    fn close(&mut self, block: Block, cut: bool, frames: &mut Frames) {
        let item = self.item(&block, if cut { Status::Incomplete } else { Status::Completed });
        let text = &block.text;
        let (news, part) = match &item.content {
            ItemContent::Message { content, .. } => (News::TextDone { text, logprobs: [] }, content.first()),
            ItemContent::Reasoning { content, .. } => (News::ReasoningDone { text }, content.first()),
            ItemContent::FunctionCall { callee, .. } => {
                (News::ArgumentsDone { name: &callee.name, arguments: text }, None)
            }
            ItemContent::CustomToolCall { input, .. } => (News::InputDone { input }, None),
        };
        for news in [news].into_iter().chain(part.map(|part| News::PartDone { part })) {
            self.sent.send(news, within_item(&block, &self.item_id), frames);
        }
        self.sent.send(News::ItemDone { item: &item }, of_item(&block), frames);
        self.state.output.push(item);
    }

    fn finish(&mut self, Finish { reason, usage, .. }: Finish, frames: &mut Frames) {
        self.state.usage = Some(usage.into());
        if reason == FinishReason::Length {
            self.state.incomplete_details = Some(IncompleteDetails { reason: "max_output_tokens" });
            self.end(Status::Incomplete, frames);
        } else {
            self.state.completed_at = Some(unix_seconds());
            self.end(Status::Completed, frames);
        }
    }

    fn fail(&mut self, error: &ApiError, frames: &mut Frames) {
        self.state.error = Some(ResponseError { code: "server_error", message: error.message().into() });
        self.end(Status::Failed, frames);
    }

    fn whole(&self) -> Response {
        reply::json(&Reply { state: &self.state, echo: &self.echo })
    }
}
