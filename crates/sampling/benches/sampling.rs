//! The time to pick or score one token of a 150,000-token vocabulary.

use std::hint::black_box;

use criterion::Criterion;
use russet_sampling::{LogprobParams, Sampler, SamplingParams, Scratch};

const VOCAB: usize = 151_936;

/// Bell-shaped logits. With `leaders`, a few tokens hold nearly all the probability, as with a trained model.
fn logits(leaders: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut logits: Vec<f32> = (0..VOCAB).map(|_| (0..12).map(|_| 2.0 * random.f32() - 1.0).sum()).collect();
    for rank in 1..=leaders {
        logits[random.usize(..VOCAB)] = 20.0 - 2.0 * (rank as f32).ln();
    }
    logits
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let plain = SamplingParams::default;
    let cases = [
        ("greedy", SamplingParams { temperature: 0.0, ..plain() }),
        ("no filter", plain()),
        ("top_k and top_p", SamplingParams { top_k: 40, top_p: 0.95, ..plain() }),
        ("top_p", SamplingParams { top_p: 0.95, ..plain() }),
        ("min_p", SamplingParams { min_p: 0.05, ..plain() }),
        ("penalty and top_k", SamplingParams { top_k: 40, repetition_penalty: 1.1, ..plain() }),
    ];
    let prompt: Vec<u32> = (0..1000).map(|index| index * 37).collect();
    let mut scratch = Scratch::default();
    for (shape, logits) in [("peaked", logits(200)), ("flat", logits(0))] {
        let mut group = criterion.benchmark_group(shape);
        for (name, params) in &cases {
            let sampler = Sampler::new(params.clone(), &prompt, VOCAB);
            group.bench_function(*name, |bencher| bencher.iter(|| sampler.sample(black_box(&logits), &mut scratch)));
        }
        for (name, top, token_ids) in [("20 logprobs", 20, Vec::new()), ("1000 chosen logprobs", 0, prompt.clone())] {
            let params = LogprobParams { top, token_ids };
            group.bench_function(name, |bencher| bencher.iter(|| params.score(black_box(&logits), 5, &mut scratch)));
        }
        group.finish();
    }
    criterion.final_summary();
}
