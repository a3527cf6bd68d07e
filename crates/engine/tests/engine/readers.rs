//! Readers that fall behind.

use std::num::NonZeroUsize;

use russet_engine::{Engine, EngineOptions, Events, LogprobParams, Request};

use crate::failures::failed_with;
use crate::rig::{VOCAB, answer, check, drain, expected, fake, request, spawn};

/// Its events take several megabytes.
fn wordy(seed: u32) -> Request {
    Request { logprobs: Some(LogprobParams { top: VOCAB, token_ids: Vec::new() }), ..request(seed, 10, 3000) }
}

/// One slot, and one more place in the queue.
fn narrow(pipelined: bool, prefix_cache: bool) -> Engine {
    let options = EngineOptions { max_sequences: NonZeroUsize::MIN, max_queued: 1, ..EngineOptions::default() };
    spawn(fake(pipelined), EngineOptions { prefix_cache, ..options })
}

/// Returns once a later request has had the slot.
fn leave_unread(engine: &Engine, request: Request) -> Events {
    let unread = engine.submit(vec![request]).unwrap();
    check(engine, &[crate::rig::request(50, 10, 5)]);
    unread
}

#[test]
fn an_unread_request_stands_aside_and_goes_on_when_it_is_read() {
    for (pipelined, prefix_cache) in [(false, true), (true, true), (false, false)] {
        let engine = narrow(pipelined, prefix_cache);
        let unread = leave_unread(&engine, wordy(0));
        check(&engine, &[request(1, 10, 5), request(2, 10, 5)]);
        let counters = engine.counters();
        assert_eq!((counters.paused, counters.running, counters.running_bytes), (1, 0, 0));
        assert!(counters.generated_tokens < 1000, "{counters:?}");

        assert_eq!(answer(&drain(unread)[0]), expected(&wordy(0)));
        assert_eq!(engine.counters().paused, 0);
        check(&engine, &[request(1, 10, 5), request(2, 10, 5)]);
    }
}

#[test]
fn the_oldest_of_too_many_unread_requests_is_given_up() {
    let engine = narrow(false, true);
    let [oldest, second, third] = [0, 1, 2].map(|seed| leave_unread(&engine, wordy(seed)));
    assert_eq!(engine.counters().paused, 2);
    assert!(failed_with(&drain(oldest)[0], "stopped reading"));
    assert_eq!(answer(&drain(third)[0]), expected(&wordy(2)));
    assert_eq!(answer(&drain(second)[0]), expected(&wordy(1)));
}
