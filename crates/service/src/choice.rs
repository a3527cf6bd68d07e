//! One choice: the engine's tokens become text, reasoning, calls, logprobs and a reason to finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use russet_chat::{Piece, Stop, TextStream, Vocabulary};
use russet_engine::{Event as EngineEvent, Logprob, TokenLogprobs};

use crate::deadline::Stamped;
use crate::reply::call_id;
use crate::timeline::Timeline;
use crate::validate::Plan;
use crate::{Candidate, EventKind, Finish, FinishReason, Logprobs, Passage, Progress, Token, Usage};

pub(crate) struct ChoiceState {
    pub(crate) plan: Arc<Plan>,
    pub(crate) prompt_index: usize,
    /// Whether this is its prompt's first choice, which stands for the prompt in progress and usage.
    pub(crate) leads: bool,
    pub(crate) usage: Usage,
    pub(crate) timeline: Timeline,
    text: TextStream,
    /// How many calls have started.
    calls: usize,
    stage: Stage,
    next_logprobs: Vec<Candidate>,
}

/// How far a choice has come. Only a prompt's first choice has the engine score it.
enum Stage {
    /// The prompt is still to be reported, and these are its scores so far.
    Scoring(Vec<TokenLogprobs>),
    /// The first choice has yet to report the prompt, and these events wait for that.
    Waiting(Vec<Stamped>),
    /// The first choice's report is to be repeated.
    Adopted(Arc<Passage>),
    Generating,
    Finished,
}

impl ChoiceState {
    pub(crate) fn new(
        plan: Arc<Plan>,
        prompt_index: usize,
        leads: bool,
        vocabulary: Arc<Vocabulary>,
        timeline: Timeline,
    ) -> Self {
        Self {
            usage: Usage { prompt_tokens: plan.prompt.len(), ..Usage::default() },
            text: TextStream::new(vocabulary, plan.text.clone()),
            calls: 0,
            stage: match plan.report_from {
                Some(_) if leads => Stage::Scoring(Vec::new()),
                Some(_) => Stage::Waiting(Vec::new()),
                None => Stage::Generating,
            },
            next_logprobs: Vec::new(),
            timeline,
            plan,
            prompt_index,
            leads,
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Finished)
    }

    /// Appends what `event` means to `out`. Nothing more may be passed after an error.
    pub(crate) fn translate(&mut self, (event, now): Stamped, out: &mut VecDeque<EventKind>) -> Result<(), Arc<str>> {
        match (event, &mut self.stage) {
            (_, Stage::Finished) => {}
            (EngineEvent::Failed(message), _) => return Err(message),
            (event, Stage::Waiting(held)) => held.push((event, now)),
            (EngineEvent::PromptLogprobs(more), Stage::Scoring(scores)) => scores.extend(more),
            (event, _) => self.advance(event, now, out),
        }
        Ok(())
    }

    /// Takes the first choice's report on the prompt, and gives back the events that waited for it.
    pub(crate) fn adopt_prompt(&mut self, prompt: &Arc<Passage>) -> Vec<Stamped> {
        match std::mem::replace(&mut self.stage, Stage::Adopted(Arc::clone(prompt))) {
            Stage::Waiting(held) => held,
            _ => Vec::new(),
        }
    }

    fn advance(&mut self, event: EngineEvent, now: Instant, out: &mut VecDeque<EventKind>) {
        match event {
            EngineEvent::Progress { cached, processed, .. } => {
                self.usage.cached_tokens = cached;
                self.timeline.run(now);
                if self.plan.progress && self.leads {
                    let (total, elapsed) = (self.usage.prompt_tokens, self.timeline.since_admission(now));
                    out.push_back(EventKind::Progress(Progress { total, cached, processed, elapsed }));
                }
            }
            EngineEvent::NextLogprobs(alternatives) => self.next_logprobs = candidates(alternatives.requested),
            EngineEvent::Token { token, logprobs, drafts } => {
                self.usage.drafted_tokens = drafts.drafted as usize;
                self.usage.accepted_tokens = drafts.accepted as usize;
                out.extend(self.take_prompt());
                self.token(Token { id: token, logprobs: logprobs.map(Logprobs::from) }, now, out);
            }
            EngineEvent::Finished { reason, preemptions } => {
                out.extend(self.take_prompt());
                let reason = match reason {
                    russet_engine::FinishReason::Stop(token) if self.is_stop_token(token) => {
                        FinishReason::StopToken(token)
                    }
                    russet_engine::FinishReason::Stop(token) => FinishReason::EndToken(token),
                    russet_engine::FinishReason::Complete => FinishReason::Complete,
                    russet_engine::FinishReason::Length => FinishReason::Length,
                };
                let by_itself = match reason {
                    FinishReason::StopToken(token) => self.plan.end_tokens.contains(&token),
                    _ => matches!(reason, FinishReason::EndToken(_) | FinishReason::Complete),
                };
                let (pieces, stop) = self.text.finish(!by_itself);
                self.report(Vec::new(), pieces, out);
                let reason = if by_itself && self.calls > 0 { FinishReason::ToolCalls } else { reason };
                out.push_back(self.finish(stop.map_or(reason, FinishReason::from), now, preemptions));
            }
            EngineEvent::PromptLogprobs(_) | EngineEvent::Failed(_) => {}
        }
    }

    fn token(&mut self, token: Token, now: Instant, out: &mut VecDeque<EventKind>) {
        self.timeline.output(now, &self.usage);
        self.usage.completion_tokens += 1;
        let ends = self.is_stop_token(token.id) || self.plan.end_tokens.contains(&token.id);
        let (pieces, stop) =
            if ends && !self.plan.text.include_stop { Default::default() } else { self.text.push(token.id) };
        self.usage.reasoning_tokens = self.text.reasoning_tokens();
        self.report(vec![token], pieces, out);
        out.extend(stop.map(|stop| self.finish(stop.into(), now, 0)));
    }

    /// `tokens` come first, with the text if that does.
    fn report(&mut self, mut tokens: Vec<Token>, pieces: Vec<Piece>, out: &mut VecDeque<EventKind>) {
        if !tokens.is_empty() && !matches!(pieces.first(), Some(Piece::Text(_))) {
            out.push_back(EventKind::Delta(Passage { text: String::new(), tokens: std::mem::take(&mut tokens) }));
        }
        out.extend(pieces.into_iter().map(|piece| match piece {
            Piece::Text(text) => EventKind::Delta(Passage { text, tokens: std::mem::take(&mut tokens) }),
            Piece::Reasoning(text) => EventKind::Reasoning(text),
            Piece::Call(name) => {
                self.calls += 1;
                EventKind::Call { index: self.calls - 1, id: call_id(), name }
            }
            Piece::Arguments(text) => EventKind::Arguments { index: self.calls - 1, text },
        }));
    }

    fn is_stop_token(&self, token: u32) -> bool {
        self.plan.stop_tokens.binary_search(&token).is_ok()
    }

    /// The report on the prompt, the first time that it is due.
    fn take_prompt(&mut self) -> Option<EventKind> {
        let scores = match std::mem::replace(&mut self.stage, Stage::Generating) {
            Stage::Scoring(scores) => scores.into_iter().map(|scores| Some(scores.into())),
            Stage::Adopted(prompt) => return Some(EventKind::Prompt(Arc::unwrap_or_clone(prompt))),
            _ => return None,
        };
        let logprobs = std::iter::once(None).chain(scores).chain(std::iter::repeat(None));
        let ids = &self.plan.prompt[self.plan.report_from?..];
        let tokens = ids.iter().zip(logprobs).map(|(&id, logprobs)| Token { id, logprobs }).collect();
        Some(EventKind::Prompt(Passage { text: self.plan.echo.clone().unwrap_or_default(), tokens }))
    }

    fn finish(&mut self, reason: FinishReason, now: Instant, preemptions: usize) -> EventKind {
        self.stage = Stage::Finished;
        let (prefill_time, decode_time) = self.timeline.finish(now, &reason, &self.usage);
        EventKind::Finish(Finish {
            reason,
            usage: self.usage,
            prefill_time,
            decode_time,
            preemptions,
            next_logprobs: std::mem::take(&mut self.next_logprobs),
        })
    }
}

impl From<Stop> for FinishReason {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::String(text) => Self::StopString(text),
            Stop::SecondCall => Self::ToolCalls,
        }
    }
}

impl From<TokenLogprobs> for Logprobs {
    fn from(TokenLogprobs { actual, alternatives }: TokenLogprobs) -> Self {
        let (top, requested) = (candidates(alternatives.top), candidates(alternatives.requested));
        Self { logprob: actual.logprob, rank: actual.rank, top, requested }
    }
}

fn candidates(logprobs: Vec<Logprob>) -> Vec<Candidate> {
    logprobs.into_iter().map(|Logprob { token, logprob, rank }| Candidate { id: token, logprob, rank }).collect()
}
