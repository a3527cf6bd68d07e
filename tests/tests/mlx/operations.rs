//! Shapes and values that no tiny checkpoint has, against the CPU backend.

use std::num::NonZeroUsize;
use std::sync::Arc;

use russet_checkpoint::{Dtype, Encoding, Floats, Weight};
use russet_kernels::{
    AttentionSpec, Backend, Batch, DeltaSpec, Encoder, ExpertsSpec, Gating, Input, MlpSpec, NormSpec, Output, Rope,
    Selection, Span, StepLimits, Store,
};
use russet_kernels_cpu::{CpuBackend, CpuOptions, Isa};
use russet_sampling::{Draw, Scratch};
use russet_tests::mlx::{GREEDY, backend};

fn values(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn weight(values: &[f32], columns: usize) -> Weight {
    let encoding = Encoding::Dense(Floats::from_f32(Dtype::F32, values));
    Weight { rows: values.len() / columns, columns, encoding, bias: None }
}

fn cpu() -> CpuBackend {
    CpuBackend::new(CpuOptions { threads: NonZeroUsize::new(1), isa: Some(Isa::Portable) }).unwrap()
}

#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32]) {
    assert_eq!(ours.len(), theirs.len());
    let error: f32 = ours.iter().zip(theirs).map(|(a, b)| (a - b).abs()).sum();
    let size: f32 = theirs.iter().map(|value| value.abs()).sum();
    assert!(error < 0.002 * size, "the errors sum to {error}, and the values to {size}");
}

/// Begins a step that prefills one sequence.
fn prefill<B: Encoder>(backend: &mut B, tokens: &[u32]) -> B::Step {
    let rows = tokens.len();
    backend.set_limits(StepLimits { tokens: rows, drafts: 0 });
    backend.set_budget(backend.bytes_for(rows));
    let state = backend.create();
    assert!(backend.reserve(state, rows));
    backend.begin(&Batch::new(&[Span::new(state, 0, Input::Tokens(tokens), rows)])).unwrap()
}

#[test]
fn mlx_applies_a_rotary_gain_to_only_the_part_that_turns() {
    fn run<B: Encoder>(mut backend: B) -> Vec<f32> {
        let rope = Rope { frequencies: vec![1.0, 0.3, 0.1, 0.02], axes: vec![0; 4], gain: 1.7 };
        let spec = AttentionSpec::plain(4, 2, 32, Arc::new(rope));
        let layer = backend.load_attention(&spec).unwrap();
        let step = prefill(&mut backend, &[0; 20]);
        let x = backend.upload(&values(1, 20 * spec.input_width()), spec.input_width()).unwrap();
        let y = backend.attention(&step, x, &layer).unwrap();
        backend.download(&y).unwrap()
    }
    assert_close(&run(backend()), &run(cpu()));
}

/// With eight query heads to a key head, spans of five to eight rows attend in two pieces.
#[test]
fn mlx_attends_in_pieces_for_short_spans_with_many_heads() {
    fn run<B: Encoder>(mut backend: B, lengths: &[usize], window: Option<usize>) -> Vec<f32> {
        let rope = Rope { frequencies: vec![1.0, 0.1], axes: vec![0; 2], gain: 1.0 };
        let sinks = Some(values(0, 16));
        let spec = AttentionSpec { window, sinks, ..AttentionSpec::plain(16, 2, 32, Arc::new(rope)) };
        let (layer, width) = (backend.load_attention(&spec).unwrap(), spec.input_width());
        backend.set_limits(StepLimits { tokens: 64, drafts: 7 });
        backend.set_budget(1 << 30);
        let states: Vec<_> = lengths.iter().map(|_| backend.create()).collect();
        let round = |round: usize| {
            let span = |(&state, &rows)| Span::new(state, round * rows, Input::Tokens(&[0; 8][..rows]), rows);
            let spans: Vec<_> = states.iter().zip(lengths).map(span).collect();
            assert!(spans.iter().all(|span| backend.reserve(span.state, span.end())));
            let step = backend.begin(&Batch::new(&spans)).unwrap();
            let x = backend.upload(&values(round as u64, lengths.iter().sum::<usize>() * width), width).unwrap();
            let y = backend.attention(&step, x, &layer).unwrap();
            backend.download(&y).unwrap()
        };
        (0..3).flat_map(round).collect()
    }
    for lengths in [&[5][..], &[8], &[7, 2, 5]] {
        for window in [None, Some(6)] {
            assert_close(&run(backend(), lengths, window), &run(cpu(), lengths, window));
        }
    }
}

#[test]
fn mlx_refuses_a_token_outside_the_vocabulary() {
    fn run<B: Encoder>(mut backend: B) -> String {
        let table = backend.load_matrix(&[weight(&values(0, 5 * 32), 32)]).unwrap();
        let step = prefill(&mut backend, &[4, 5]);
        backend.embed(&step, &table).err().unwrap().0
    }
    assert_eq!(run(backend()), run(cpu()));
}

#[test]
fn mlx_selects_no_token_where_the_host_would_pick_none() {
    let mut logits = vec![[1.0; 40]; 5];
    (logits[0][17], logits[1][39], logits[2]) = (f32::NAN, f32::INFINITY, [f32::NEG_INFINITY; 40]);
    (logits[3][..9]).fill(f32::NEG_INFINITY);
    let expected = logits.iter().map(|row| {
        let draw = Draw { temperature: 0.0, top_k: None, top_p: 1.0, min_p: 0.0, uniform: 0.0 };
        draw.pick(row, &mut Scratch::default()).unwrap_or(u32::MAX)
    });
    let expected: Vec<_> = expected.collect();
    assert_eq!(expected, [u32::MAX, u32::MAX, u32::MAX, 9, 0]);

    for selection in [GREEDY, Selection { temperature: 0.5, top_p: 0.9, ..GREEDY }] {
        let mut backend = backend();
        let table = backend.load_matrix(&[weight(logits.as_flattened(), 40)]).unwrap();
        let state = backend.create();
        assert!(backend.reserve(state, 5));
        let spans = [Span::new(state, 0, Input::Tokens(&[0, 1, 2, 3, 4]), 5)];
        let step = backend.begin(&Batch { selections: Some(&[selection; 5]), ..Batch::new(&spans) }).unwrap();
        let rows = backend.embed(&step, &table).unwrap();
        let pending = backend.submit(step, Some(rows)).unwrap();
        assert!(matches!(backend.collect(pending).unwrap(), Output::Tokens(tokens) if tokens == expected));
    }
}

/// The hardest case for the matrix form: every key is the same, is written at full strength, and hardly decays.
#[test]
fn mlx_delta_rule_is_stable_when_keys_repeat() {
    fn run<B: Encoder>(mut backend: B) -> Vec<f32> {
        let spec = DeltaSpec {
            key_heads: 1,
            value_heads: 1,
            key_dim: 32,
            value_dim: 32,
            convolution: [0.0, 0.0, 0.0, 1.0].repeat(96),
            decay_rates: vec![1e-4],
            decay_offsets: vec![0.0],
            norm: NormSpec { weight: vec![1.0; 32], epsilon: 1e-6 },
        };
        let layer = backend.load_delta(&spec).unwrap();
        let step = prefill(&mut backend, &[0; 150]);
        let row = |seed| [values(0, 32), values(0, 32), values(seed, 64), vec![6.0, 0.0]].concat();
        let x = backend.upload(&(1..=150).flat_map(row).collect::<Vec<_>>(), spec.input_width()).unwrap();
        let y = backend.delta(&step, x, &layer).unwrap();
        backend.download(&y).unwrap()
    }
    assert_close(&run(backend()), &run(cpu()));
}

#[test]
fn mlx_breaks_ties_between_experts_by_index() {
    fn run<B: Encoder>(mut backend: B, rows: usize) -> Vec<f32> {
        let part = |seed| weight(&values(seed, 32 * 32), 32);
        let expert =
            |seed| MlpSpec { gate: part(seed), up: part(seed + 50), down: part(seed + 100), gating: Gating::Silu };
        let (router, experts) = (weight(&[0.0; 40 * 32], 32), (0..40).map(expert).collect());
        let layer = backend.load_experts(&ExpertsSpec { router, experts, top_k: 3, renormalise: false, shared: None });
        let x = backend.upload(&values(7, rows * 32), 32).unwrap();
        let y = backend.experts(&x, &layer.unwrap()).unwrap();
        backend.download(&y).unwrap()
    }
    // Unsorted, sorted, and more than one product takes.
    for rows in [2, 30, 11_000] {
        assert_close(&run(backend(), rows), &run(cpu(), rows));
    }
}

/// Published encoders have heads of 64 and of 72.
#[test]
fn mlx_attends_among_patches_at_published_widths() {
    fn run<B: Encoder>(mut backend: B, width: usize) -> Vec<f32> {
        let qkv = backend.upload(&values(1, 30 * 6 * width), 6 * width).unwrap();
        let patches = backend.patches(qkv, 2, Some(&values(2, 30 * width / 2))).unwrap();
        let y = backend.attend_all(&patches, 4..17).unwrap();
        backend.download(&y).unwrap()
    }
    for width in [64, 72] {
        assert_close(&run(backend(), width), &run(cpu(), width));
    }
}
