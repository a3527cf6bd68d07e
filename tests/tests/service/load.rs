//! Memory, the queue, time limits, progress and cancellation.

use std::sync::mpsc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use russet_service::{Constraint, ErrorKind, EventKind, FinishReason, Generation, Progress};
use russet_tests::faults::{Fault, Faults};

use super::*;

/// A million tokens, which no test waits for.
pub fn endless() -> Request {
    Request::new(lamps(2), Params { n: Some(128), ..seeded(1, 8000) })
}

/// Runs `test` where large requests wait to be prepared until it drops its argument.
pub fn with_preparation_held(test: impl AsyncFnOnce(mpsc::Sender<()>)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    let (hold, released) = mpsc::channel();
    runtime.spawn_blocking(move || released.recv());
    runtime.block_on(test(hold));
}

async fn next_progress(generation: &mut Generation) -> Option<Progress> {
    match generation.next().await.unwrap().unwrap().kind {
        EventKind::Progress(progress) => Some(progress),
        _ => None,
    }
}

#[tokio::test]
async fn prompts_share_a_small_cache_and_one_that_can_never_fit_is_refused() {
    let (small, roomy) = (start(Options { cache_memory_mb: some(1), ..options(TINY) }), tiny());
    let limit = small.info().context_length;
    assert!((1000..8192).contains(&limit), "the cache holds {limit} tokens");

    let error = refusal(&small, Request::new(lamps(limit + 1), greedy(1))).await;
    let names_both = [limit, limit + 1].iter().all(|count| error.to_string().contains(&count.to_string()));
    assert!(
        error.kind() == ErrorKind::TooLong && names_both && error.to_string().contains("cache_memory_mb"),
        "{error}"
    );
    assert_eq!(small.counters().steps, 0);

    let run =
        |service| join_all((0..20).map(move |id| answer(service, Prompt::Tokens(vec![10 + id; 500]), greedy(80))));
    for (crowded, free) in run(&small).await.into_iter().zip(run(&roomy).await) {
        assert_eq!(crowded.output, free.output);
    }
    assert!(small.counters().peak_bytes <= 1 << 20 && roomy.counters().peak_bytes > 1 << 20);

    let finish = answer(&small, lamps(limit - 10), greedy(32_000)).await.finish;
    assert_eq!((finish.reason, finish.usage.completion_tokens), (FinishReason::Length, 10));
}

#[tokio::test]
async fn a_repeated_prompt_counts_its_cached_tokens_as_prompt_tokens() {
    for (disable_prefix_cache, cached_tokens) in [(false, 299), (true, 0)] {
        let service = start(Options { disable_prefix_cache, ..options(TINY) });
        let (cold, warm) =
            (answer(&service, lamps(300), greedy(5)).await, answer(&service, lamps(300), greedy(5)).await);
        assert_eq!(cold.finish.usage.cached_tokens, 0);
        assert_eq!((warm.finish.usage.prompt_tokens, warm.finish.usage.cached_tokens), (300, cached_tokens));
        assert_eq!(cold.output, warm.output);
    }
}

#[tokio::test]
async fn every_step_of_a_long_prefill_is_an_event() {
    let service = start(Options { prefill_step_size: some(100), ..options(TINY) });
    let request = Request::new(lamps(450), Params { progress: true, ..greedy(1) });
    let (mut generation, mut seen) = (service.generate(request).await.unwrap(), Vec::new());
    while let Some(Progress { total, cached, processed, .. }) = next_progress(&mut generation).await {
        seen.push((total, cached, processed));
    }
    assert_eq!(seen, [0, 100, 200, 300, 400, 450].map(|processed| (450, 0, processed)));
}

#[tokio::test]
async fn a_retry_reuses_the_chunks_of_an_abandoned_prefill() {
    let service = start(Options { prefill_step_size: some(64), ..options(TINY) });
    let request = Request::new(lamps(7000), Params { progress: true, ..greedy(1) });
    let mut abandoned = service.generate(request.clone()).await.unwrap();
    while next_progress(&mut abandoned).await.unwrap().processed < 640 {}
    drop(abandoned);
    assert_idle(&service).await;
    let mut retry = service.generate(request).await.unwrap();
    assert!(next_progress(&mut retry).await.unwrap().cached >= 640);
}

#[tokio::test]
async fn dropping_a_stream_or_an_unstreamed_reply_cancels_running_and_queued_choices() {
    let service = start(Options { max_num_seqs: some(4).unwrap(), ..options(TINY) });
    let mut streamed = service.generate(endless()).await.unwrap();
    streamed.next().await.unwrap().unwrap();
    let mut unstreamed = Box::pin(service.generate(endless()).await.unwrap().complete());
    assert!((&mut unstreamed).now_or_never().is_none());
    drop((streamed, unstreamed));
    assert_idle(&service).await;
}

#[test]
fn a_short_chat_waits_for_no_preparation_and_a_large_request_waits_once() {
    with_preparation_held(async |hold| {
        let service = tiny();
        let mut large = Box::pin(service.generate(Request::new(lamps(5000), greedy(1))));
        assert!((&mut large).now_or_never().is_none());
        // These are never polled again, so they keep the turns that they are given.
        let mut later = [(); 4].map(|()| Box::pin(service.tokenize(lamps(5000), None)));
        assert!(later.iter_mut().all(|request| request.now_or_never().is_none()));

        let chat = Prompt::Chat(Conversation::new(vec![Message::new(Role::User, "hi"); 200]));
        service.generate(Request::new(chat, greedy(1))).now_or_never().expect("it waited").unwrap();
        drop(hold);
        tokio::time::timeout(Duration::from_secs(120), large).await.expect("it waited again").unwrap();
    });
}

#[tokio::test]
async fn choices_without_a_token_limit_do_not_take_room_for_the_whole_context() {
    let service = tiny();
    let request = Request::new(lamps(2), Params { n: Some(32), logprobs: Some(20), ..Params::default() });
    let admitted = join_all((0..4).map(|_| service.generate(request.clone()))).await;
    admitted.iter().for_each(|generation| assert_eq!(generation.as_ref().err(), None));
}

#[tokio::test]
async fn a_full_queue_refuses_a_request_whole_and_recovers() {
    let service =
        start(Options { max_num_seqs: some(1).unwrap(), max_queued_seqs: some(129).unwrap(), ..options(TINY) });
    let first = service.generate(endless()).await.unwrap();
    let full = refusal(&service, endless()).await;
    assert_eq!((full.kind(), full.retry_after()), (ErrorKind::Overloaded, Some(Duration::from_secs(1))));
    let never = refusal(&service, Request { prompts: vec![lamps(1); 2], ..endless() }).await;
    assert!(never.kind() == ErrorKind::Invalid && never.to_string().contains("limit is 130"), "{never}");
    assert_eq!(never.retry_after(), None);
    drop(first);
    assert_idle(&service).await;
    assert!(service.health().is_ok() && service.generate(endless()).await.is_ok());
}

#[test]
fn no_more_requests_wait_to_be_prepared_than_the_engine_holds() {
    with_preparation_held(async |hold| {
        let service =
            start(Options { max_num_seqs: some(1).unwrap(), max_queued_seqs: some(1).unwrap(), ..options(TINY) });
        let large = || Request::new(lamps(5000), greedy(1));
        let mut waiting = [large(), large()].map(|request| Box::pin(service.generate(request)));
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));

        let constrained = Request::new(lamps(1), Params { constraint: Some(Constraint::JsonObject), ..greedy(1) });
        let errors = [
            refusal(&service, large()).await,
            refusal(&service, constrained.clone()).await,
            service.tokenize(lamps(5000), None).await.unwrap_err(),
        ];
        for error in errors {
            assert!(error.retry_after().is_some() && error.to_string().contains("waiting to be prepared"), "{error}");
        }
        // A small request has no need to wait.
        answer(&service, lamps(1), greedy(1)).await;
        drop(waiting);
        drop(hold);
        complete(&service, constrained).await;
    });
}

#[tokio::test]
async fn a_failed_step_counts_each_of_its_choices_as_an_error() {
    let faults = Faults::default();
    let service = faults.start(&Settings::new(options(TINY)).unwrap());
    faults.fail_next(Fault::CollectError);
    let generation = service.generate(Request::new(lamps(2), Params { n: Some(3), ..greedy(5) })).await.unwrap();
    assert_eq!(generation.complete().await.unwrap_err().kind(), ErrorKind::Internal);
    let metrics = service.metrics();
    let has = |name, end| metrics.lines().any(|line| line.starts_with(name) && line.ends_with(end));
    assert!(has("vllm:request_success_total", r#""error"} 3"#) && has("russet:failed_steps_total", " 1"), "{metrics}");
}

#[tokio::test]
async fn the_sooner_of_the_two_time_limits_ends_a_request() {
    for (server, client) in [(0.125, None), (0.125, Some(600.0)), (600.0, Some(0.125))] {
        let service = start(Options { timeout: Some(server), ..options(TINY) });
        let request = Request { timeout: client.map(Duration::from_secs_f64), ..endless() };
        let error = async { service.generate(request).await?.complete().await }.await.unwrap_err();
        assert!(error.kind() == ErrorKind::Timeout && error.to_string().contains("125ms"), "{error}");
    }
}

#[tokio::test]
async fn a_stream_that_timed_out_frees_the_engine_before_it_is_dropped() {
    let service = tiny();
    let request = Request { timeout: Some(Duration::from_millis(250)), ..endless() };
    let mut generation = service.generate(request).await.unwrap();
    while generation.next().await.unwrap().is_ok() {}
    assert!(generation.next().await.is_none());
    assert_idle(&service).await;
}

#[tokio::test]
async fn a_time_limit_stops_the_work_while_nothing_reads_the_stream() {
    let service = tiny();
    let request = Request { timeout: Some(Duration::from_secs(3600)), ..endless() };
    let mut unread = service.generate(request).await.unwrap();
    unread.next().await.unwrap().unwrap();
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(3601)).await;
    tokio::time::resume();
    assert_idle(&service).await;
    assert_eq!(unread.complete().await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn the_choices_of_a_prompt_share_its_scores() {
    let service = start(Options { prefill_step_size: some(64), ..options(TINY) });
    let params = Params { prompt_logprobs: Some(2), stop: vec!["a".into(), "e".into()], ..seeded(1, 12) };
    let alone = answer(&service, lamps(600), params.clone()).await;
    // The prompt is cached now, so the other choices get their tokens while the first is still being scored.
    let before = service.counters().computed_tokens;
    let mut generation = service.generate(Request::new(lamps(600), Params { n: Some(8), ..params })).await.unwrap();
    let mut kinds = vec![Vec::new(); 8];
    while let Some(event) = generation.next().await.transpose().unwrap() {
        kinds[event.choice].push(event.kind);
    }
    assert!(service.counters().computed_tokens - before < 2 * 600);
    for kinds in kinds {
        let [EventKind::Prompt(prompt), deltas @ .., EventKind::Finish(_)] = &kinds[..] else { panic!("{kinds:?}") };
        assert_eq!(Some(prompt), alone.prompt.as_ref());
        assert!(!deltas.is_empty() && deltas.iter().all(|kind| matches!(kind, EventKind::Delta(_))));
    }
}
