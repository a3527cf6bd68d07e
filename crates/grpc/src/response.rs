//! The service's reports, as messages.

use russet_service::{
    Candidate, Completion, Event, EventKind, Finish, FinishReason, ModelInfo, Passage, Progress, Scores, Service,
    Token, ToolCall, Usage, limits,
};

use crate::proto;
use crate::proto::finish::Matched;
use crate::proto::generate_event::Kind;

pub fn completion(service: &Service, completion: Completion) -> proto::GenerateResponse {
    let call = |ToolCall { id, name, arguments }| proto::ToolCall { id, name, arguments };
    let choices = completion.choices.into_iter().map(|choice| proto::Choice {
        prompt: choice.prompt.map(|prompt| passage(service, prompt)),
        output: Some(passage(service, choice.output)),
        finish: Some(finish(service, choice.finish)),
        reasoning: choice.reasoning,
        tool_calls: choice.tool_calls.into_iter().map(call).collect(),
    });
    proto::GenerateResponse { choices: choices.collect(), usage: Some(usage(completion.usage)) }
}

pub fn event(service: &Service, event: Event) -> proto::GenerateEvent {
    let kind = match event.kind {
        EventKind::Progress(Progress { total, cached, processed, elapsed }) => Kind::Progress(proto::Progress {
            total: count(total),
            cached: count(cached),
            processed: count(processed),
            seconds: elapsed.as_secs_f64(),
        }),
        EventKind::Prompt(prompt) => Kind::Prompt(passage(service, prompt)),
        EventKind::Delta(delta) => Kind::Delta(passage(service, delta)),
        EventKind::Reasoning(text) => Kind::Reasoning(text),
        EventKind::Call { id, name, .. } => Kind::ToolCall(proto::ToolCall { id, name, arguments: String::new() }),
        EventKind::Arguments { text, .. } => Kind::Arguments(text),
        EventKind::Finish(end) => Kind::Finish(finish(service, end)),
    };
    proto::GenerateEvent { choice: count(event.choice), kind: Some(kind) }
}

pub fn scores(scores: Scores) -> proto::ScoreResponse {
    let items = scores.scores.into_iter().zip(scores.logprobs);
    proto::ScoreResponse {
        items: items.map(|(scores, logprobs)| proto::ItemScores { scores, logprobs }).collect(),
        usage: Some(usage(scores.usage)),
    }
}

pub fn model_info(info: &ModelInfo) -> proto::ModelInfo {
    proto::ModelInfo {
        name: info.name.clone(),
        source: info.source.clone(),
        backend: info.backend.clone(),
        end_token_ids: info.end_token_ids.clone(),
        capabilities: Some(proto::Capabilities {
            context_length: count(info.context_length),
            vocab_size: count(info.vocab_size),
            chat: info.chat_template.is_some(),
            max_alternatives: count(limits::ALTERNATIVES),
            max_prompts: count(limits::PROMPTS),
            images: info.takes_images(),
            image_placeholder: info.image_placeholder.clone().unwrap_or_default(),
            drafters: info.drafters.clone(),
            tool_call_parser: info.tool_call_parser.unwrap_or_default().into(),
            reasoning_parser: info.reasoning_parser.unwrap_or_default().into(),
        }),
    }
}

fn passage(service: &Service, passage: Passage) -> proto::Passage {
    let token = |Token { id, logprobs }| proto::Token {
        id,
        logprobs: logprobs.map(|at| proto::Logprobs {
            actual: Some(candidate(service, Candidate { id, logprob: at.logprob, rank: at.rank })),
            top: candidates(service, at.top),
            requested: candidates(service, at.requested),
        }),
    };
    proto::Passage { text: passage.text, tokens: passage.tokens.into_iter().map(token).collect() }
}

fn candidate(service: &Service, Candidate { id, logprob, rank }: Candidate) -> proto::Candidate {
    proto::Candidate { id, logprob, rank, utf8: service.token_bytes(id).to_vec() }
}

fn candidates(service: &Service, candidates: Vec<Candidate>) -> Vec<proto::Candidate> {
    candidates.into_iter().map(|each| candidate(service, each)).collect()
}

fn finish(service: &Service, finish: Finish) -> proto::Finish {
    use proto::FinishReason::{Length, Stop, ToolCalls};
    let (reason, matched) = match finish.reason {
        FinishReason::EndToken(id) | FinishReason::StopToken(id) => (Stop, Some(Matched::StopTokenId(id))),
        FinishReason::StopString(text) => (Stop, Some(Matched::StopString(text))),
        FinishReason::Complete => (Stop, None),
        FinishReason::ToolCalls => (ToolCalls, None),
        FinishReason::Length => (Length, None),
    };
    proto::Finish {
        reason: reason.into(),
        matched,
        usage: Some(usage(finish.usage)),
        next_logprobs: candidates(service, finish.next_logprobs),
    }
}

fn usage(usage: Usage) -> proto::Usage {
    proto::Usage {
        prompt_tokens: count(usage.prompt_tokens),
        cached_tokens: count(usage.cached_tokens),
        completion_tokens: count(usage.completion_tokens),
        reasoning_tokens: count(usage.reasoning_tokens),
        drafted_tokens: count(usage.drafted_tokens),
        accepted_tokens: count(usage.accepted_tokens),
    }
}

/// Counts are 32 bits wide, so that JSON clients get numbers rather than strings.
fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
