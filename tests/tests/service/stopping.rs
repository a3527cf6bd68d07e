//! Where an output ends, and that the stream and the unstreamed reply agree on it.

use futures_util::StreamExt;
use russet_service::{EventKind, FinishReason, Passage};

use super::*;

fn forcing(token: u32) -> Params {
    Params { logit_bias: vec![(token, 100.0)], ..greedy(6) }
}

#[tokio::test]
async fn end_tokens_from_every_file_stop_generation() {
    // `config.json` names 0 and `generation_config.json` names 2.
    let service = edited(|folder| set_key(&folder.join("tokenizer_config.json"), "eos_token", "<|im_start|>"));
    assert_eq!(service.info().end_token_ids, [0, 1, 2]);
    for token in 0..3 {
        let choice = answer(&service, lamps(2), Params { skip_special_tokens: Some(false), ..forcing(token) }).await;
        assert_eq!((ids(&choice), &*choice.output.text), (vec![token], ""));
        assert_eq!(choice.finish.reason, FinishReason::EndToken(token));
    }
}

#[tokio::test]
async fn end_tokens_can_be_ignored_postponed_or_shown() {
    let service = tiny();
    let ignored = answer(&service, lamps(2), Params { ignore_eos: true, ..forcing(2) }).await;
    assert_eq!((ids(&ignored), &*ignored.output.text, &ignored.finish.reason), (vec![2; 6], "", &FinishReason::Length));
    let shown = Params { ignore_eos: true, skip_special_tokens: Some(false), ..forcing(2) };
    assert_eq!(answer(&service, lamps(2), shown).await.output.text, "<|im_end|>".repeat(6));
    let postponed = answer(&service, lamps(2), Params { min_tokens: Some(4), ..forcing(2) }).await;
    assert_eq!((ids(&postponed).len(), postponed.finish.reason), (5, FinishReason::EndToken(2)));
}

#[tokio::test]
async fn a_stop_token_is_counted_but_shown_only_on_request() {
    let service = tiny();
    let lamp = service.tokenize(lamps(1), None).await.unwrap()[0];
    for (include_stop, expected) in [(false, ""), (true, " lamp")] {
        let params = Params { stop_token_ids: vec![lamp], include_stop, ignore_eos: true, ..forcing(lamp) };
        let Choice { output, finish, .. } = answer(&service, lamps(2), params).await;
        assert_eq!((&*output.text, finish.usage.completion_tokens), (expected, 1));
        assert_eq!(finish.reason, FinishReason::StopToken(lamp));
    }
}

#[tokio::test]
async fn a_stop_string_waits_for_min_tokens() {
    let service = tiny();
    let lamp = service.tokenize(lamps(1), None).await.unwrap()[0];
    let params = Params { stop: vec!["am".into()], min_tokens: Some(2), ..forcing(lamp) };
    assert_eq!(answer(&service, lamps(2), params).await.output.text, " lamp lamp l");
}

/// The tiny model samples nearly at random, so its text is full of split and broken characters.
#[tokio::test]
async fn for_any_stop_and_limit_the_stream_is_the_reply_and_ends_at_the_stops_last_token() {
    let (service, mut random) = (tiny(), fastrand::Rng::with_seed(1));
    let decode = async |ids: &[u32]| service.detokenize(ids.to_vec(), true).await.unwrap();
    let (mut stopped, mut limited) = (0, 0);
    for seed in 0..150 {
        let free = answer(&service, lamps(2), Params { logprobs: Some(1), ..seeded(seed, 30) }).await;
        let (free_ids, characters) = (ids(&free), free.output.text.chars().collect::<Vec<_>>());
        assert_eq!(free.output.text, decode(&free_ids).await);
        let stop: String = characters.iter().skip(random.usize(..characters.len())).take(random.usize(1..6)).collect();
        // A later token decides whether bytes are broken, so such a stop has no last token of its own.
        let stop = stop.trim_end_matches('\u{fffd}').to_owned();
        let (limit, include_stop) = (random.usize(1..=30), random.bool());

        let (mut count, mut expected, mut reason) = (0, String::new(), FinishReason::Length);
        while count < limit && reason == FinishReason::Length {
            count += 1;
            expected = decode(&free_ids[..count]).await;
            if let Some(start) = expected.find(&stop).filter(|_| !stop.is_empty()) {
                expected.truncate(start + if include_stop { stop.len() } else { 0 });
                reason = FinishReason::StopString(stop.clone());
            }
        }
        *if reason == FinishReason::Length { &mut limited } else { &mut stopped } += 1;
        let expected = Passage { text: expected, tokens: free.output.tokens[..count].to_vec() };

        let params = Params { stop: vec![stop], include_stop, logprobs: Some(1), ..seeded(seed, limit as i64) };
        let reply = answer(&service, lamps(2), params.clone()).await;
        assert_eq!((&reply.output, &reply.finish.reason), (&expected, &reason));
        assert_eq!(reply.finish.usage.completion_tokens, count);

        let stream = service.generate(Request::new(lamps(2), params)).await.unwrap();
        let mut events: Vec<_> = stream.map(|event| event.unwrap().kind).collect().await;
        assert!(matches!(events.pop(), Some(EventKind::Finish(finish)) if finish.reason == reason));
        let mut joined = Passage::default();
        for event in events {
            let EventKind::Delta(delta) = event else { panic!("{event:?} among the deltas") };
            joined.text += &delta.text;
            joined.tokens.extend(delta.tokens);
        }
        assert_eq!(joined, expected);
    }
    assert!(stopped > 30 && limited > 30, "{stopped} stopped and {limited} reached the limit");
}

#[tokio::test]
async fn a_stop_string_ends_only_its_own_choice_and_frees_the_engine() {
    let service = tiny();
    let lamp = service.tokenize(lamps(1), None).await.unwrap()[0];
    let stopping = Params { stop: vec!["p l".into()], max_tokens: None, n: Some(50), ..forcing(lamp) };
    let request =
        Request { prompts: vec![lamps(2); 2], params: vec![stopping, seeded(1, 40)], timeout: None, id: None };
    let mut generation = service.generate(request).await.unwrap();
    for _ in 0..51 {
        while !matches!(generation.next().await.unwrap().unwrap().kind, EventKind::Finish(_)) {}
    }
    assert_eq!(generation.usage().completion_tokens, 50 * 2 + 40);
    assert_idle(&service).await;
}
