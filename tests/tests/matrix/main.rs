//! On the CPU backend, a request's tokens and logprobs are bit-identical whatever else the engine is doing.

mod grammars;
mod images;
mod neighbours;
mod resuming;
mod speculation;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use russet_engine::{Engine, EngineOptions, Request, SamplingParams, SubmitError};
use russet_kernels_cpu::{CpuBackend, CpuOptions, Isa};
use russet_tests::matrix::{Matrix, fixed_depth, greedy, mixed_requests, prompt, run, run_alone};
use russet_tests::models::{ALL_TINY, FAMILIES, QUANTIZED_FAMILIES, REAL, TINY, TINY_MIXED, open_with};

fn cpu(model: &str, threads: usize, isa: Option<Isa>) -> impl Fn(EngineOptions) -> Engine {
    move |options| {
        let backend = move || CpuBackend::new(CpuOptions { threads: NonZeroUsize::new(threads), isa });
        Engine::spawn(backend, open_with(model, (model == REAL).then_some(4)), options).unwrap()
    }
}

fn request(topic: u64, length: usize, max_tokens: usize, sampling: SamplingParams) -> Request {
    Request { sampling, ..greedy(prompt(topic, length), max_tokens) }
}

#[test]
fn tiny_checkpoints_answer_alike_under_every_mix() {
    for model in ALL_TINY.into_iter().chain(FAMILIES).chain(QUANTIZED_FAMILIES).collect::<BTreeSet<_>>() {
        let matrix = Matrix::new(cpu(model, 1, None), mixed_requests(600, 72), None);
        for (threads, step_tokens) in [(1, 1), (1, 7), (2, 48), (3, 4096)] {
            matrix.together(cpu(model, threads, None), step_tokens);
        }
        for (threads, step_tokens, prefix_cache) in [(1, 13, true), (2, 256, true), (1, 64, false)] {
            matrix.preempted(cpu(model, threads, None), step_tokens, prefix_cache);
        }
        matrix.without_logprobs(cpu(model, 1, None));
    }
}

#[test]
fn so_does_each_instruction_set() {
    for isa in Isa::available() {
        let mut matrix = Matrix::new(cpu(TINY_MIXED, 1, Some(isa)), mixed_requests(300, 24), None);
        matrix.speculation = fixed_depth(5);
        matrix.together(cpu(TINY_MIXED, 2, Some(isa)), 100);
        matrix.preempted(cpu(TINY_MIXED, 1, Some(isa)), 29, true);
    }
}

#[test]
fn so_does_the_real_model_at_4_bits() {
    let matrix = Matrix::new(cpu(REAL, 2, None), mixed_requests(150, 8), None);
    matrix.together(cpu(REAL, 1, None), 512);
    matrix.preempted(cpu(REAL, 2, None), 37, true);
}

#[test]
fn hot_greedy_and_biased_requests_answer_alike_in_whatever_order_they_end() {
    let engine = cpu(TINY, 1, None)(EngineOptions { prefix_cache: false, ..EngineOptions::default() });
    let kinds = [
        SamplingParams { temperature: 2.0, ..SamplingParams::default() },
        SamplingParams { temperature: 0.0, ..SamplingParams::default() },
        SamplingParams { logit_bias: vec![(50, 5.0)], ..SamplingParams::default() },
    ];
    for lengths in [[4, 8, 12], [4, 12, 8], [8, 4, 12], [8, 12, 4], [12, 4, 8], [12, 8, 4]] {
        let requests: Vec<_> =
            kinds.iter().zip(lengths).map(|(kind, most)| request(0, 9, most, kind.clone())).collect();
        assert_eq!(run(&engine, &requests), run_alone(&engine, &requests));
    }
}

#[test]
fn equal_seeds_repeat_under_load_and_others_differ() {
    let engine = cpu(TINY, 1, None)(EngineOptions::default());
    let seeded = [1, 1, 2].map(|seed| request(0, 9, 20, SamplingParams { seed, ..SamplingParams::default() }));
    let answers = run(&engine, &seeded);
    assert_eq!(answers[0], answers[1]);
    assert_ne!(answers[0].tokens, answers[2].tokens);
    assert_eq!(run(&engine, &[mixed_requests(200, 30), seeded.to_vec()].concat())[16..], answers);
}

#[test]
fn twenty_long_prompts_share_a_cache_that_holds_three_and_one_that_cannot_fit_is_refused() {
    let requests: Vec<_> = (0..20).map(|topic| request(topic, 1000, 40, SamplingParams::default())).collect();
    let roomy = cpu(TINY, 1, None)(EngineOptions::default());
    run(&roomy, &[request(0, 1000, 0, SamplingParams::default())]);
    let budget = 3 * roomy.counters().peak_bytes;
    let tight = cpu(TINY, 1, None)(EngineOptions { cache_bytes: NonZeroUsize::new(budget), ..Default::default() });

    let refusal = tight.submit(vec![request(0, 4000, 1, SamplingParams::default())]).unwrap_err();
    assert!(matches!(&refusal, SubmitError::Invalid(invalid) if invalid.problem.contains("4000")), "{refusal}");
    assert_eq!(tight.counters().steps, 0);
    assert_eq!(run(&tight, &requests), run(&roomy, &requests));
    assert!(tight.counters().preemptions > 0 && tight.counters().peak_bytes <= budget);
}
