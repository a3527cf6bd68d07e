//! `/v1/score`: how likely each label is to follow the query joined with each item.

use axum::response::Response;
use russet_service::{Prompt, ScoreRequest, Service, limits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::input::{Prompts, TokenLists};
use crate::object::{Object, required};
use crate::{reply, unsupported};

/// How likely each label is to follow the query joined with each item.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "ScoreRequest")]
#[schemars(example = json!({"query": "The city of ", "items": ["Lyon", "Kyoto"], "label_token_ids": [100, 101]}))]
pub struct Question {
    /// One string or one list of token ids.
    query: Option<Prompts>,
    #[schemars(required)]
    items: Option<Prompts>,
    /// One list for all items, or one for each.
    #[schemars(required)]
    label_token_ids: Option<TokenLists>,
    item_first: Option<bool>,
    /// Whether the scores are normalised over the labels.
    apply_softmax: Option<bool>,
    #[schemars(extend("exclusiveMinimum" = 0))]
    temperature: Option<f64>,
    return_token_logprobs: Option<bool>,
    /// Only requests with the same salt share the prefix cache.
    #[schemars(length(min = 1, max = limits::CACHE_SALT_CHARS))]
    cache_salt: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Scores<'a> {
    object: &'static str,
    model: &'a str,
    /// By item, then by label.
    scores: Vec<Vec<f64>>,
    token_logprobs: Option<Vec<Vec<f32>>>,
    pooled_hidden_states: (),
    usage: ScoreUsage,
}

#[derive(Serialize, JsonSchema)]
struct ScoreUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

/// The request, and whether its reply shows logprobs.
fn translate(fields: Question, body: &Object) -> Result<(ScoreRequest, bool)> {
    unsupported::refuse(body, &[unsupported::SCORE, unsupported::IMAGE_DATA])?;
    let mut queries = fields.query.map_or(Vec::new(), |Prompts(queries)| queries);
    if queries.len() > 1 {
        return Err(ApiError::invalid("query", "must be one string or one list of token ids"));
    }
    let request = ScoreRequest {
        // Clients send "" for no query, also beside items of token ids.
        query: queries.pop().filter(|query| *query != Prompt::Text(String::new())),
        items: required("items", fields.items)?.0,
        label_token_ids: required("label_token_ids", fields.label_token_ids)?.into_vec(),
        item_first: fields.item_first == Some(true),
        apply_softmax: fields.apply_softmax == Some(true),
        temperature: fields.temperature,
        cache_salt: fields.cache_salt,
        timeout: None,
    };
    Ok((request, fields.return_token_logprobs == Some(true)))
}

pub async fn score(service: Service, body: Body<Question>) -> Result<Response> {
    let ((request, show_logprobs), claim) = body.read(translate).await?;
    let scoring = service.start_scoring(request).await?;
    drop(claim);
    let scores = scoring.complete().await?;
    let large = scores.scores.iter().map(Vec::len).sum::<usize>() > reply::MANY_LOGPROBS;
    let write = move || {
        reply::json(&Scores {
            object: "scoring",
            model: &service.info().name,
            scores: scores.scores,
            token_logprobs: show_logprobs.then_some(scores.logprobs),
            pooled_hidden_states: (),
            usage: ScoreUsage { prompt_tokens: scores.usage.prompt_tokens, total_tokens: scores.usage.total_tokens() },
        })
    };
    Ok(reply::offload_if(large, write).await)
}
