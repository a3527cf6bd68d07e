//! Steps that fail, and engines that stop.

use std::num::NonZeroUsize;

use russet_engine::{Engine, EngineOptions, Event, SubmitError};
use russet_kernels::Error;

use crate::fake::{Cue, Fake};
use crate::rig::{VOCAB, answer, check, empty_llama, expected, fake, request, run, spawn};

pub fn failed_with(events: &[Event], cause: &str) -> bool {
    matches!(events.last(), Some(Event::Failed(message)) if message.contains(cause))
}

#[test]
fn a_failed_step_fails_its_own_requests_and_spoils_no_later_answer() {
    for pipelined in [false, true] {
        for cue in [Cue::SubmitFails, Cue::SubmitPanics, Cue::CollectFails, Cue::CollectPanics] {
            let options = EngineOptions { max_sequences: NonZeroUsize::new(2).unwrap(), ..EngineOptions::default() };
            let engine = spawn(Fake { cues: [(4, cue)].into(), ..fake(pipelined) }, options);
            let requests = [request(0, 20, 10), request(1, 20, 10), request(0, 30, 10)];
            let events = run(&engine, &requests);
            assert!(failed_with(&events[0], "on cue") && failed_with(&events[1], "on cue"));
            assert_eq!(answer(&events[2]), expected(&requests[2]));
            check(&engine, &requests);
            assert!(engine.is_healthy() && engine.counters().failed_steps > 0);
        }
    }
}

#[test]
fn a_state_that_reached_the_cache_while_its_step_failed_is_not_reused() {
    let engine = spawn(Fake { cues: [(1, Cue::CollectFails)].into(), ..fake(true) }, EngineOptions::default());
    // It stops at its first token, by which time its second step is in flight.
    let mut stopped = request(0, 20, 10);
    stopped.sampling.stop_token_ids = (0..VOCAB as u32).collect();
    let events = run(&engine, &[stopped.clone(), request(1, 20, 10)]);
    assert_eq!(answer(&events[0]), expected(&stopped));
    assert!(failed_with(&events[1], "on cue"));
    check(&engine, &[request(0, 20, 10)]);
}

#[test]
fn logits_that_are_not_numbers_fail_only_their_request() {
    for pipelined in [false, true] {
        let engine = spawn(Fake { cues: [(2, Cue::NotANumber)].into(), ..fake(pipelined) }, EngineOptions::default());
        let events = run(&engine, &[request(0, 20, 10), request(1, 20, 10)]);
        assert!(failed_with(&events[0], "not finite"));
        assert_eq!(answer(&events[1]), expected(&request(1, 20, 10)));
    }
}

#[test]
fn a_panic_outside_a_step_ends_every_request_and_shows_in_health() {
    let engine = spawn(Fake { cues: [(0, Cue::StoreBreaks)].into(), ..fake(false) }, EngineOptions::default());
    let events = run(&engine, &[request(0, 20, 2), request(1, 20, 10)]);
    assert!(events.len() == 2 && events.iter().all(|events| failed_with(events, "stopped")));
    assert!(!engine.is_healthy());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(engine.stopped());
    assert_eq!(engine.submit(vec![request(0, 1, 1)]).unwrap_err(), SubmitError::Stopped);
}

#[test]
fn a_backend_that_cannot_be_made_is_a_start_error() {
    let folder = tempfile::tempdir().unwrap();
    let make = || Err::<Fake, _>(Error("no device".into()));
    let error = Engine::spawn(make, empty_llama(folder.path(), VOCAB), EngineOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "no device");
}

#[test]
fn a_backend_that_fails_every_step_stops_the_engine() {
    let cues = (2..100).map(|step| (step, Cue::SubmitFails)).collect();
    let options = EngineOptions { max_sequences: NonZeroUsize::MIN, ..EngineOptions::default() };
    let engine = spawn(Fake { cues, ..fake(true) }, options);
    let events = run(&engine, &[request(0, 20, 10), request(1, 20, 10)]);
    assert!(failed_with(&events[0], "on cue") && failed_with(&events[1], "stopped"));
    assert!(!engine.is_healthy());
}

#[test]
fn neither_a_request_that_always_fails_nor_a_passing_failure_does() {
    // Each request's step fails, and the probe after it works. The last one's first probe fails too.
    let cues = (0..20).step_by(2).chain([19]).map(|step| (step, Cue::CollectPanics)).collect();
    let engine = spawn(Fake { cues, ..fake(false) }, EngineOptions::default());
    for _ in 0..10 {
        assert!(failed_with(&run(&engine, &[request(0, 20, 10)])[0], "on cue"));
    }
    check(&engine, &[request(0, 20, 10)]);
}

#[test]
fn a_sequence_that_loses_its_memory_in_a_step_that_it_sits_out_spoils_no_other_step() {
    // The first two take turns, one token a step.
    let (max_sequences, step_tokens) = (NonZeroUsize::new(2).unwrap(), NonZeroUsize::new(1));
    let options = EngineOptions { max_sequences, step_tokens, ..EngineOptions::default() };
    let engine = spawn(Fake { cues: [(12, Cue::LosesAll)].into(), ..fake(false) }, options);
    let requests = [request(0, 2, 20), request(1, 2, 20), request(2, 2, 20)];
    let events = run(&engine, &requests);
    assert!(failed_with(&events[0], "on cue") && failed_with(&events[1], "on cue"));
    assert_eq!(answer(&events[2]), expected(&requests[2]));
    assert_eq!(engine.counters().failed_steps, 1);
}
