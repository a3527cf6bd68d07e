//! Mixed load from 200 clients on a small cache and queue, with disconnects, slow readers and steps that fail.
//!
//! `cargo xtask soak` runs it for ten minutes, by setting `SOAK_SECONDS` and `SOAK_MODEL`. The load comes in rounds, and
//! after each the server must be empty again, which is also when its memory is measured.

mod client;
mod grpc;
mod http;
mod question;
mod server;

use std::alloc::System;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use russet_kernels::Encoder;
use russet_kernels_cpu::{CpuBackend, CpuOptions};
use russet_tests::models::{TINY, argument};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::client::{Crowd, Tally};
use crate::question::{Answer, Question, Route, Salt};
use crate::server::{QUEUED, Role, SEQUENCES, Server, Status};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const CLIENTS: usize = 200;
/// A machine that is too busy to get through everything in these rounds is given up to four times as many.
const ROUNDS: u32 = 5;
/// A round has this many answers, however long that takes.
const LEAST_ANSWERS: usize = 40;
const ANSWERS_PER_FAULT: usize = 100;
/// The cache holds one sequence of this length, or a few of the questions'.
const CACHE_TOKENS: usize = 1500;
/// A hang fails the test after this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// What a backend is allowed.
struct Leeway {
    /// The mean error of logprobs, unless they must equal the solo run's.
    tolerance: Option<f64>,
    /// How much its resident size may grow after the second round.
    spare_bytes: usize,
}

#[test]
fn cpu_stays_right_and_flat_under_load_and_faults() {
    let leeway = Leeway { tolerance: None, spare_bytes: 32 << 20 };
    // The clients need a core too.
    soak("cpu", || CpuBackend::new(CpuOptions { threads: Some(NonZeroUsize::MIN), isa: None }), leeway);
}

#[cfg(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64")))]
#[test]
fn mlx_stays_right_and_flat_under_load_and_faults() {
    // MLX keeps the buffers that it frees, and is slow to have seen every size.
    let leeway = Leeway { tolerance: Some(russet_tests::mlx::TOLERANCE), spare_bytes: 128 << 20 };
    soak("mlx", || Ok(russet_tests::mlx::backend()), leeway);
}

fn soak<B: Encoder>(name: &str, make_backend: fn() -> russet_kernels::Result<B>, leeway: Leeway) {
    if let Some(role) = Role::of_this_process() {
        return role.serve(make_backend);
    }
    // Two crowds would need more sockets than macOS allows by default.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let time = Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(30, |seconds| seconds.parse().unwrap()));
    let model = std::env::var("SOAK_MODEL").unwrap_or_else(|_| argument(TINY));

    let mut solo = Server::start(name, &Role { model: model.clone(), small_cache_mb: None });
    let alone = Crowd::new(solo.address);
    http::prefill(solo.address, CACHE_TOKENS);
    let small_cache_mb = NonZeroUsize::new(solo.status().peak_bytes.div_ceil(1 << 20));
    let mut server = Server::start(name, &Role { model, small_cache_mb });
    let crowd = Crowd::new(server.address);

    // The cache of grammars fills at once, so that a slow run does not take its growth for a leak.
    for seed in (0..64).map(|index| u64::MAX - index) {
        crowd.ask_once(&Question { seed, has_schema: true, salt: Salt::Own, ..Question::filling(1) });
    }
    let mut rounds = Vec::new();
    for round in 1..=4 * ROUNDS {
        run_round(&mut server, &crowd, time / ROUNDS);
        let status = empty(&mut server, &crowd);
        println!("round {round}: {status}");
        rounds.push(status);
        if round >= ROUNDS
            && has_flat_round(&rounds)
            && evidence(&crowd.tally(), &status).iter().all(|&(_, count)| count > 0)
        {
            break;
        }
    }
    let (mut tally, last) = (crowd.tally(), rounds[rounds.len() - 1]);
    for (what, count) in evidence(&tally, &last) {
        println!("{count:9} {what}");
        assert!(count > 0, "there were no {what}");
    }
    println!("{:9} pauses for slow readers", last.pauses);
    // A fault also takes the step that was submitted ahead.
    assert!(tally.victims.values().all(|&count| count <= 2 * SEQUENCES), "{:?}", tally.victims);
    assert_flat(&rounds, leeway.spare_bytes);
    compare_with_solo(&mut tally.answers, &alone, time / 10, leeway.tolerance);
}

/// Lets every client ask for `time`, with a fault now and then, and waits for the requests that were admitted.
fn run_round(server: &mut Server, crowd: &Crowd, time: Duration) {
    let (start, before) = (Instant::now(), crowd.tally().answers.len());
    std::thread::scope(|scope| {
        let open = crowd.open();
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(|| crowd.keep_asking())).collect();
        let mut next_fault = before + LEAST_ANSWERS / 2;
        // Only a client that has found something wrong ends early.
        while !clients.iter().any(|client| client.is_finished()) {
            let answers = crowd.tally().answers.len();
            if start.elapsed() > time && answers >= before + LEAST_ANSWERS {
                break;
            }
            if answers >= next_fault {
                inject(server, crowd);
                next_fault = answers + ANSWERS_PER_FAULT;
            }
            assert!(start.elapsed() < time + PATIENCE, "stuck at {:?}", server.status());
            std::thread::sleep(Duration::from_millis(20));
        }
        drop(open);
    });
}

/// Fails the next step, unless an earlier fault is still to strike.
fn inject(server: &mut Server, crowd: &Crowd) {
    if server.status().injected == crowd.faults.load(SeqCst) {
        crowd.faults.fetch_add(1, SeqCst);
        server.inject();
    }
}

/// Checks that every place in the queue is free, and that no memory is held once a fault has cleared the cache.
fn empty(server: &mut Server, crowd: &Crowd) -> Status {
    let start = Instant::now();
    // The requests of clients that have left may still be on their way in or out.
    loop {
        let all_places = crowd.ask_once(&Question::filling(SEQUENCES + QUEUED));
        inject(server, crowd);
        crowd.ask_once(&Question::filling(1));
        let status = server.status();
        if all_places.is_some() && (status.sequences, status.used_bytes) == (0, 0) {
            return status;
        }
        assert!(start.elapsed() < PATIENCE, "something is still held: {status:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// What the run claims to have covered, and how often it happened.
fn evidence(tally: &Tally, status: &Status) -> Vec<(String, usize)> {
    let counts = [
        ("refusals with 429 or RESOURCE_EXHAUSTED", tally.refusals),
        ("disconnects", tally.disconnects),
        ("answers that were read slowly", tally.slow_answers),
        ("injected faults", status.injected),
        ("requests that they failed", tally.victims.values().sum()),
        ("preemptions for lack of memory", status.preemptions.saturating_sub(status.pauses)),
        ("cache hits", status.cache_hits),
        ("accepted drafts", status.accepted_drafts),
    ];
    let answers = Route::ALL.map(|route| {
        let count = tally.answers.iter().filter(|(question, _)| question.route == route).count();
        (format!("answers by {route:?}"), count)
    });
    answers.into_iter().chain(counts.map(|(what, count)| (what.into(), count))).collect()
}

/// A leak adds to the heap in every round. What grows once does not, like the tokenizer's table for one more thread.
fn has_flat_round(rounds: &[Status]) -> bool {
    rounds.windows(2).any(|pair| pair[1].heap_bytes < pair[0].heap_bytes + (64 << 10))
}

/// Only the resident size shows a leak outside the heap, but it also moves with the allocators' spare memory.
fn assert_flat(rounds: &[Status], spare_bytes: usize) {
    let (warm, last) = (rounds[1], rounds[rounds.len() - 1]);
    assert!(has_flat_round(rounds) && last.heap_bytes < warm.heap_bytes + (10 << 20), "the heap keeps growing");
    let slack = spare_bytes.max(warm.resident_bytes / 10);
    assert!(last.resident_bytes < warm.resident_bytes + slack, "the process keeps growing");
}

/// Asks a random sample again, one at a time and unstreamed, for about `time`.
fn compare_with_solo(answers: &mut [(Question, Answer)], alone: &Crowd, time: Duration, tolerance: Option<f64>) {
    fastrand::Rng::with_seed(0).shuffle(answers);
    let (start, mut compared, mut parted) = (Instant::now(), 0, 0);
    for (question, answer) in answers {
        if compared >= LEAST_ANSWERS && start.elapsed() > time {
            break;
        }
        let solo = alone.ask_once(&Question { stream: false, ..question.clone() }).expect("the solo server is idle");
        compared += 1;
        match (tolerance, answer.mean_error(&solo)) {
            (None, _) => assert_eq!(answer.choices, solo.choices, "{question:?}"),
            (Some(tolerance), Some(error)) => assert!(error <= tolerance, "{question:?} is off by {error}"),
            (Some(_), None) => parted += 1,
        }
    }
    println!("{compared:9} answers compared with their solo runs; {parted} took another token");
    // Within a tolerance, a draw that falls right between two tokens can go either way.
    assert!(parted <= 2 + compared / 50);
}
