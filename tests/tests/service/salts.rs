//! `cache_salt`: requests reuse only what others with the same salt have computed.

use russet_service::{Field, ImageSource, ScoreRequest};
use russet_tests::models::QWEN3_5;
use russet_tests::pictures::png;
use russet_tests::vision::QWEN3_VL;

use super::*;

/// Each salt in the order of use, and whether it has been used before.
const SALTS: [(Option<&str>, bool); 6] =
    [(None, false), (Some("a"), false), (Some("b"), false), (Some("a"), true), (None, true), (Some("b"), true)];

fn salted(salt: Option<&str>) -> Params {
    Params { cache_salt: salt.map(Into::into), logprobs: Some(2), ..greedy(3) }
}

#[tokio::test]
async fn a_prompt_is_cached_for_its_own_salt_and_answered_alike_under_any() {
    for model in [TINY, QWEN3_5] {
        let (service, mut outputs) = (start(options(model)), Vec::new());
        for (salt, is_warm) in SALTS {
            let reply = answer(&service, lamps(200), salted(salt)).await;
            assert_eq!(reply.finish.usage.cached_tokens, if is_warm { 199 } else { 0 }, "{model} {salt:?}");
            outputs.push(reply.output);
        }
        assert!(outputs.iter().all(|output| *output == outputs[0]));
    }
}

#[tokio::test]
async fn prompts_that_run_together_share_only_within_a_salt() {
    let params = SALTS.map(|(salt, _)| salted(salt)).into();
    let request = Request { params, ..Request::batch(vec![lamps(500); SALTS.len()], Params::default()) };
    let choices = complete(&tiny(), request).await.choices;
    let shared: Vec<_> = choices.iter().map(|choice| choice.finish.usage.cached_tokens > 0).collect();
    assert_eq!(shared, SALTS.map(|(_, is_warm)| is_warm));
}

#[tokio::test]
async fn scoring_takes_a_salt() {
    let service = tiny();
    let request = ScoreRequest { items: vec![lamps(100)], label_token_ids: vec![vec![9]], ..ScoreRequest::default() };
    for (salt, is_warm) in SALTS {
        let scores = service.score(ScoreRequest { cache_salt: salt.map(Into::into), ..request.clone() }).await;
        assert_eq!(scores.unwrap().usage.cached_tokens > 0, is_warm, "{salt:?}");
    }
    let error = service.score(ScoreRequest { cache_salt: Some(String::new()), ..request }).await.unwrap_err();
    assert_eq!(error.field(), Some(Field::CacheSalt));
}

#[tokio::test]
async fn an_image_is_encoded_once_for_each_salt() {
    let (service, image) = (start(options(QWEN3_VL)), ImageSource::File(png(90, 70, 1).into()));
    // No two prompts start alike, so only the cache of images can help.
    let prompt = |index| text(&format!("{index}<|vision_start|><|image_pad|><|vision_end|>"));
    for (index, (salt, is_warm)) in SALTS.into_iter().enumerate() {
        let before = service.counters().encoded_images;
        answer(&service, prompt(index).with_images(vec![image.clone()]), salted(salt)).await;
        assert_eq!(service.counters().encoded_images - before, u64::from(!is_warm), "{salt:?}");
    }
}

#[tokio::test]
async fn a_salt_has_1_to_1024_characters() {
    let service = tiny();
    answer(&service, lamps(1), salted(Some(&"é".repeat(1024)))).await;
    for salt in [String::new(), "s".repeat(1025)] {
        let error = refusal(&service, Request::new(lamps(1), salted(Some(&salt)))).await;
        assert!(error.field() == Some(Field::CacheSalt) && !error.to_string().contains("sss"), "{error}");
    }
}
