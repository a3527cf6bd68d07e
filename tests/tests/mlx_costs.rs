//! What the MLX backend asks of MLX: calls, evaluations and memory. Those are counted for the whole process, so these
//! tests have a program to themselves, and take turns.

#![cfg(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64")))]

use std::sync::{Mutex, MutexGuard, PoisonError};

use russet_kernels::{Input, Span, StateId, Store};
use russet_kernels_mlx::MlxBackend;
use russet_tests::mlx::{DRAFTS, Rig, TOLERANCE, backend, error};
use russet_tests::models::{self, GPT_OSS, MISTRAL, QWEN3_5, TINY, TINY_F32};
use russet_tests::reference::Reference;
use russet_tests::teacher::Teacher;

/// MLX may give an array a freed buffer that is up to two pages too large.
const ROUNDING: usize = 2 * if cfg!(target_os = "macos") { 16384 } else { 4096 };

const VOCABULARY: usize = 397;

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes of MLX's live arrays, beyond those that the store admits to.
fn uncounted_bytes(rig: &mut Rig) -> usize {
    rig.backend.memory_use().unwrap().active.saturating_sub(rig.backend.used_bytes())
}

#[cfg(target_os = "linux")]
#[test]
fn mlx_decodes_sixteen_sequences_with_the_calls_of_one_and_one_evaluation() {
    use russet_tests::mlx::Meter;

    let _turn = turn();
    // The sixteen straddle a step in capacity.
    let [one, sixteen, alike] = [vec![60], (52..68).collect(), vec![60; 16]].map(|lengths| {
        let mut rig = Rig::new(&models::open(TINY), 8192);
        let mut decoding = rig.start(lengths);
        rig.advance(&mut decoding);
        let before = Meter::read();
        rig.advance(&mut decoding);
        let after = Meter::read();
        rig.finish(decoding);
        assert_eq!(after.evaluations - before.evaluations, 1);
        after.operations - before.operations
    });
    println!("{one} calls for one sequence, {sixteen} for sixteen");
    assert!(one > 20, "the meter missed calls");
    // The other five embed, normalise, project, pick tokens, and find each row's greatest logit.
    assert!(one <= 2 * 21 + 5, "each of two layers should take 21 calls, but the step took {one}");
    assert!(sixteen <= one + 2, "only the mask should cost more: {one} calls became {sixteen}");
    assert_eq!(alike, sixteen, "on Metal, sequences of one length need their mask too");
}

#[cfg(target_os = "linux")]
#[test]
fn mlx_gives_an_idle_device_the_first_layer_early() {
    use russet_tests::mlx::Meter;

    let _turn = turn();
    let mut rig = Rig::new(&models::open(TINY), 256);
    let state = prefilled(&mut rig, 10);
    let (spans, before) = ([rig.span(state, Input::Tokens(&[9])).unwrap()], Meter::read());
    let pending = rig.submit(&spans, None);
    assert_eq!(Meter::read().evaluations - before.evaluations, 2);
    rig.logits(pending);
}

/// Runs a span of `rows(index)` for each state. All but a first row are drafts, and half of those are rejected.
fn verify(rig: &mut Rig, states: &[StateId], rows: impl Fn(usize) -> usize) {
    let spans = states.iter().enumerate().map(|(index, &state)| {
        let span = rig.span(state, Input::Tokens(&[9; 1 + DRAFTS][..rows(index)])).unwrap();
        Span { drafts: span.rows() - 1, ..span }
    });
    let spans: Vec<_> = spans.collect();
    let pending = rig.submit(&spans, None);
    rig.logits(pending);
    spans.iter().for_each(|span| rig.backend.truncate(span.state, span.end() - span.drafts / 2));
}

fn prefilled(rig: &mut Rig, length: usize) -> StateId {
    let (state, prompt) = (rig.backend.create(), vec![9; length]);
    let spans = [Span { outputs: 0, ..rig.span(state, Input::Tokens(&prompt)).unwrap() }];
    let pending = rig.submit(&spans, None);
    rig.logits(pending);
    state
}

/// The sequences' lengths straddle a step in capacity, so most are padded, and a rollback must leave them so.
#[cfg(target_os = "linux")]
#[test]
fn mlx_verifies_sixteen_sequences_with_the_calls_of_two() {
    use russet_tests::mlx::Meter;

    let _turn = turn();
    for name in [TINY, GPT_OSS, QWEN3_5] {
        let mut rig = Rig::with_budget(&models::open(name), |_| usize::MAX);
        let [two, sixteen] = [2, 16].map(|count| {
            let states: Vec<_> = (0..count).map(|index| prefilled(&mut rig, 70 - 3 * index)).collect();
            let rows = |index: usize| 1 + DRAFTS - index % DRAFTS;
            (0..2).for_each(|_| verify(&mut rig, &states, rows));
            let before = Meter::read();
            verify(&mut rig, &states, rows);
            let after = Meter::read();
            states.into_iter().for_each(|state| rig.backend.release(state));
            after.operations - before.operations
        });
        println!("{name}: {two} calls for two sequences, {sixteen} for sixteen");
        // With more rows, each of two layers may sort its experts.
        let sorting = if name == GPT_OSS { 2 * 7 } else { 0 };
        assert!(sixteen <= two + sorting, "{name}: {two} calls became {sixteen}");
    }
}

#[test]
fn mlx_verifies_and_rolls_back_without_copying_the_cache() {
    let _turn = turn();
    let mut rig = Rig::with_budget(&models::open(TINY), |_| usize::MAX);
    let states = [1100, 700, 1030, 900].map(|length| prefilled(&mut rig, length));
    verify(&mut rig, &states, |_| 3);
    let layer_bytes = rig.backend.used_bytes() / 2;
    let before = rig.backend.memory_use().unwrap().active;
    for round in 0..10 {
        verify(&mut rig, &states[round % 2..], |index| 1 + (index + round) % 3);
    }
    let extra = rig.backend.memory_use().unwrap().peak - before;
    assert!(extra < layer_bytes, "a step took {extra} bytes, and a layer's cache is {layer_bytes}");
}

#[test]
fn mlx_window_layers_do_not_grow() {
    let _turn = turn();
    let mut rig = Rig::new(&models::open(MISTRAL), 128);
    let state = prefilled(&mut rig, 100);
    let before = rig.backend.memory_use().unwrap().active;
    for _ in 0..10 {
        let spans = [rig.span(state, Input::Tokens(&[7; 200])).unwrap()];
        let pending = rig.submit(&spans, None);
        rig.logits(pending);
        verify(&mut rig, &[state], |_| 4);
    }
    assert!(rig.length(state) > 2000);
    assert!(rig.backend.memory_use().unwrap().active < before + 2 * ROUNDING);
}

#[test]
fn mlx_decodes_without_copying_the_cache() {
    let _turn = turn();
    let mut rig = Rig::new(&models::open(TINY), 17 * 512);
    let mut decoding = rig.start(257..273);
    rig.advance(&mut decoding);
    let layer_bytes = rig.backend.used_bytes() / 2;
    let before = rig.backend.memory_use().unwrap().active;
    for _ in 0..20 {
        rig.advance(&mut decoding);
    }
    let extra = rig.backend.memory_use().unwrap().peak - before;
    println!("{extra} bytes at the peak, beside {layer_bytes} for each layer's cache");
    assert!(extra < layer_bytes / 2, "a step took {extra} bytes, and a layer's keys are {}", layer_bytes / 2);

    // A newcomer does cost a copy, which shows that the peak would reveal one.
    let mut newcomer = rig.start([260]);
    rig.advance(&mut newcomer);
    assert!(rig.backend.memory_use().unwrap().peak - before > layer_bytes);
}

#[test]
fn mlx_memory_stays_flat_while_short_requests_come_and_go() {
    let _turn = turn();
    let mut rig = Rig::new(&models::open(TINY_F32), 8192);
    let long = rig.backend.create();
    let mut readings = Vec::new();
    let mut in_flight = None;
    for _ in 0..64 {
        let short = rig.backend.create();
        for step in 0..100 {
            let token = [step];
            let mut spans = vec![rig.span(long, Input::Tokens(&token)).unwrap()];
            match step {
                0 => spans.extend(rig.span(short, Input::Tokens(&[4; 20]))),
                1..10 => spans.extend(rig.span(short, Input::Tokens(&[5]))),
                10 => rig.backend.shelve(short),
                20 => rig.backend.release(short),
                _ => {}
            }
            in_flight.replace(rig.submit(&spans, None)).map(|earlier| rig.logits(earlier));
        }
        readings.push(uncounted_bytes(&mut rig));
    }
    // Three arrays are alive at each reading. Even a scalar left behind by each step would add more than this.
    let spread = readings.iter().max().unwrap() - readings.iter().min().unwrap();
    assert!(spread < 3 * ROUNDING, "{readings:?}");
}

#[test]
fn mlx_store_stays_right_and_within_its_budget_under_any_use() {
    let _turn = turn();
    for (name, rounds) in [(TINY_F32, 300), (MISTRAL, 300), (GPT_OSS, 300), (QWEN3_5, 300)] {
        use_at_random(name, rounds);
    }
}

/// Sequences of the reference's texts start, prefill, decode, draft, verify, sit out, fork, roll back, rest and leave at
/// random, under a budget that is often full, with a step in flight.
fn use_at_random(name: &str, rounds: usize) {
    let (checkpoint, passages) = (models::open(name), Reference::of(name).passages);
    let mut alone = checkpoint.head().ok().map(|head| Teacher::with_head(&checkpoint, &head, backend()));
    let mut rig = Rig::with_budget(&checkpoint, |backend| 5 * backend.bytes_for(256));
    let mut random = fastrand::Rng::with_seed(2);
    let mut sequences: Vec<(StateId, usize)> = Vec::new();
    let (mut in_flight, mut weights) = (None, None);
    let (mut checked, mut forks, mut refusals, mut rollbacks) = (0, 0, 0, 0);

    for round in 0..rounds {
        if sequences.len() < 3 || random.u8(..8) == 0 {
            sequences.push((rig.backend.create(), random.usize(..passages.len())));
        }
        let chosen = random.usize(..sequences.len());
        let (state, text) = sequences[chosen];
        let position = rig.length(state).saturating_sub(random.choice([0, 0, 1, 3, 20]).unwrap());
        let used = rig.backend.used_bytes();
        match random.u8(..12) {
            _ if sequences.len() > 8 => rig.backend.release(sequences.swap_remove(chosen).0),
            0 => rig.backend.truncate(state, rig.backend.resumable(state, position)),
            1 => rig.backend.shelve(state),
            2 => rig.backend.release(sequences.swap_remove(chosen).0),
            _ => {}
        }
        assert!(rig.backend.used_bytes() <= used);

        // A span ends with its drafts that will be rejected, which are wrong. `kept` is where they start.
        let (mut plans, may_draft) = (Vec::new(), random.bool());
        random.shuffle(&mut sequences);
        for &(state, text) in &sequences {
            let (start, tokens) = (rig.length(state), &passages[text].tokens);
            let rows = random.choice([0, 1, 1, 1, 1, 1, 1, 2, 6, 7, 45, 70]).unwrap().min(tokens.len() - 1 - start);
            let drafts = if may_draft { random.usize(..=DRAFTS).min(tokens.len() - 1 - start - rows) } else { 0 };
            let (kept, used) = (start + rows + random.usize(..=drafts), rig.backend.used_bytes());
            if rows > 0 && rig.backend.reserve(state, start + rows + drafts) {
                let input = [&tokens[start..kept], &vec![11; start + rows + drafts - kept]].concat();
                plans.push((state, text, input, drafts, kept));
            } else {
                assert_eq!(rig.backend.used_bytes(), used);
                refusals += usize::from(rows > 0);
            }
        }
        if random.u8(..5) == 0
            && sequences.contains(&(state, text))
            && let Some(fork) = rig.backend.fork(state, rig.backend.resumable(state, position))
        {
            sequences.push((fork, text));
            forks += 1;
        }
        assert!(rig.backend.used_bytes() <= 5 * rig.backend.bytes_for(256));
        if plans.is_empty() {
            continue;
        }

        let (mut spans, mut expected) = (Vec::new(), Vec::new());
        for (state, text, input, drafts, kept) in &plans {
            let outputs = random.usize(..=input.len().min(drafts + 2));
            let span = Span { drafts: *drafts, ..Span::new(*state, rig.length(*state), Input::Tokens(input), outputs) };
            expected.extend((span.end() - outputs..span.end()).map(|at| (at < *kept).then_some((*text, at))));
            spans.push(span);
        }
        if let Some(alone) = alone.as_mut().filter(|_| round % 12 == 0) {
            let texts = spans.iter().zip(&plans).map(|(span, plan)| (*span, &passages[plan.1].tokens[..span.start]));
            check_drafts(&mut rig, alone, &texts.filter(|(span, _)| span.start > 0).collect::<Vec<_>>());
        }
        let logits_bytes = expected.len() * VOCABULARY * size_of::<f32>();
        if let Some((pending, rows)) = in_flight.replace((rig.submit(&spans, None), expected)) {
            let logits = rig.logits(pending);
            assert_eq!(logits.len(), rows.len() * VOCABULARY);
            for (logits, (text, at)) in logits.chunks(VOCABULARY).zip(rows).filter_map(|(a, b)| Some((a, b?))) {
                let error = error(&passages[text], at, logits);
                assert!(error < TOLERANCE, "{name}: an error of {error} at position {at}, before round {round}");
                checked += 1;
            }
        }
        // There are at most eight arrays for each sequence, and one of logits.
        let extra = uncounted_bytes(&mut rig).saturating_sub(logits_bytes);
        let extra = extra.saturating_sub(*weights.get_or_insert(extra));
        assert!(
            extra < (8 * sequences.len() + 1) * ROUNDING,
            "{name}: {extra} bytes were not counted in round {round}"
        );
        for &(state, .., kept) in &plans {
            rollbacks += usize::from(kept < rig.length(state));
            rig.backend.truncate(state, kept);
        }
    }
    println!("{name}: {checked} rows checked, {forks} forks, {refusals} refusals, {rollbacks} rollbacks");
    assert!(checked > 300 && forks > 10 && refusals > 10 && rollbacks > 50);
}

/// Drafts up to three deep, for each span that is reserved that far, and compares with each text's drafts alone.
fn check_drafts(rig: &mut Rig, alone: &mut Teacher<MlxBackend>, texts: &[(Span<'_>, &[u32])]) {
    const GUESSES: [u32; 3] = [30, 200, 41];
    let expected: Vec<_> = texts.iter().map(|(_, text)| alone.drafts(text, &GUESSES)).collect();
    for (depth, guess) in GUESSES.chunks(1).enumerate() {
        let deep = texts.iter().zip(&expected).filter(|((span, _), _)| span.rows() > depth);
        let (spans, rows): (Vec<_>, Vec<_>) = deep
            .map(|((span, _), rows)| {
                (Span::new(span.state, span.start + depth, Input::Tokens(guess), 1), &rows[depth][..])
            })
            .unzip();
        if !spans.is_empty() {
            let worst = rig.draft(&spans).iter().zip(rows.concat()).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(f64::from(worst) < TOLERANCE, "a logit is off by {worst} at depth {depth}");
        }
    }
}
