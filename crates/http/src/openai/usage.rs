//! What a reply reports of its cost.

use russet_service::{Finish, Usage};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionUsage")]
pub struct WireUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

/// Drafts, under OpenAI's names for the tokens of a predicted output. Rejected ones are not in `completion_tokens`.
#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<Usage> for WireUsage {
    fn from(usage: Usage) -> Self {
        let Usage {
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            reasoning_tokens,
            drafted_tokens,
            accepted_tokens,
        } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: usage.total_tokens(),
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails {
                reasoning_tokens,
                accepted_prediction_tokens: accepted_tokens,
                rejected_prediction_tokens: drafted_tokens - accepted_tokens,
            },
        }
    }
}

/// llama.cpp's account of one choice.
#[derive(Serialize, JsonSchema)]
pub struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_second: f64,
    draft_n: usize,
    draft_n_accepted: usize,
}

impl From<&Finish> for Timings {
    fn from(Finish { usage, prefill_time, decode_time, .. }: &Finish) -> Self {
        let rate = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        let (prefill, decode) = (prefill_time.as_secs_f64(), decode_time.as_secs_f64());
        let prompt_n = usage.prompt_tokens - usage.cached_tokens;
        Self {
            cache_n: usage.cached_tokens,
            prompt_n,
            prompt_ms: prefill * 1e3,
            prompt_per_second: rate(prompt_n, prefill),
            predicted_n: usage.completion_tokens,
            predicted_ms: decode * 1e3,
            // The first token comes with the prefill.
            predicted_per_second: rate(usage.completion_tokens.saturating_sub(1), decode),
            draft_n: usage.drafted_tokens,
            draft_n_accepted: usage.accepted_tokens,
        }
    }
}
