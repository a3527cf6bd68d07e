//! The vectorised passes against the definitions, written plainly: sorted, and in f64.

use fastrand::Rng;
use russet_sampling::{Draw, LogprobParams, NotFinite, Sampler, SamplingParams, Scratch};

/// Rows of awkward sizes that are peaked, flat, or full of ties.
fn random_logits(random: &mut Rng) -> Vec<f32> {
    let size = *random.choice(&[3, 17, 64, 65, 200, 1000, 4099]).unwrap();
    let spread = *random.choice(&[0.0, 1.0, 10.0, 60.0]).unwrap();
    let (offset, tied) = (40.0 * random.f32() - 20.0, random.bool());
    let logit = |_| {
        let logit = offset + spread * random.f32().powi(3);
        if tied { logit.round() } else { logit }
    };
    (0..size).map(logit).collect()
}

/// Each token's weight after the filters of `draw`, with `top_p` moved by `slack`.
fn kept_weights(logits: &[f32], draw: &Draw, slack: f64) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let weight = |&logit: &f32| ((f64::from(logit) - max) / f64::from(draw.temperature)).exp();
    let weights: Vec<f64> = logits.iter().map(weight).collect();
    let mut sorted = weights.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let mut least = draw.top_k.map_or(0.0, |k| sorted[k - 1]);
    sorted.retain(|&weight| weight >= least);
    let mut missing = (f64::from(draw.top_p) + slack) * sorted.iter().sum::<f64>();
    for weight in sorted.into_iter().filter(|_| draw.top_p < 1.0) {
        least = weight;
        missing -= weight;
        if missing <= 0.0 {
            break;
        }
    }
    let least = least.max(draw.min_p.into());
    weights.into_iter().map(|weight| if weight >= least { weight } else { 0.0 }).collect()
}

/// Whether `token` is the one that `draw` defines, allowing for rounding at the edges of `top_p` and of its interval.
fn is_defined_token(token: u32, logits: &[f32], draw: &Draw) -> bool {
    const ROUNDING: f64 = 2e-6;
    [0.0, -ROUNDING, ROUNDING].into_iter().any(|slack| {
        let weights = kept_weights(logits, draw, slack);
        let total: f64 = weights.iter().sum();
        let (before, own) = (weights[..token as usize].iter().sum::<f64>() / total, weights[token as usize] / total);
        own > 0.0 && (before - ROUNDING..before + own + ROUNDING).contains(&f64::from(draw.uniform))
    })
}

fn first_greatest(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best }) as u32
}

#[test]
fn draws_follow_the_definition() {
    let (mut random, mut scratch) = (Rng::with_seed(1), Scratch::default());
    for case in 0..4000 {
        let logits = random_logits(&mut random);
        let most_k = *random.choice(&[8, 50, 5000]).unwrap();
        let draw = Draw {
            temperature: *random.choice(&[0.2, 0.7, 1.0, 3.0]).unwrap(),
            top_k: random.bool().then(|| random.usize(2..logits.len().min(most_k))),
            top_p: *random.choice(&[1.0, 1.0, 0.99, 0.9, 0.5, 0.01]).unwrap(),
            min_p: *random.choice(&[0.0, 0.0, 0.001, 0.2, 1.0]).unwrap(),
            uniform: [0.0, 1.0_f32.next_down()].get(case % 20).copied().unwrap_or_else(|| random.f32()),
        };
        let token = draw.pick(&logits, &mut scratch).unwrap();
        assert!(is_defined_token(token, &logits, &draw), "case {case}: {draw:?} gave {token}");
        assert_eq!(Draw { temperature: 0.0, ..draw }.pick(&logits, &mut scratch), Ok(first_greatest(&logits)));
    }
}

#[test]
fn edits_equal_editing_a_copy() {
    let (mut random, mut scratch) = (Rng::with_seed(2), Scratch::default());
    for case in 0..300 {
        let logits = random_logits(&mut random);
        let size = logits.len();
        let mut tokens = |most| (0..random.usize(..most)).map(|_| random.u32(1..size as u32)).collect::<Vec<_>>();
        let (prompt, biased, allowed, stops) = (tokens(300), tokens(5), tokens(40), tokens(3));
        let unedited = SamplingParams { top_k: random.usize(..6), seed: case, ..SamplingParams::default() };
        let params = SamplingParams {
            repetition_penalty: *random.choice(&[1.0, 0.5, 1.7]).unwrap(),
            frequency_penalty: *random.choice(&[0.0, -0.5, 2.0]).unwrap(),
            presence_penalty: *random.choice(&[0.0, 1.0]).unwrap(),
            logit_bias: biased.iter().map(|&token| (token, 20.0 * random.f32() - 5.0)).collect(),
            allowed_token_ids: (case % 3 == 0).then(|| [vec![0], allowed].concat()),
            stop_token_ids: [stops, vec![first_greatest(&logits).max(1)]].concat(),
            min_tokens: random.usize(..8),
            ..unedited.clone()
        };
        params.check(size).unwrap();
        let (mut sampler, draws) = (Sampler::new(params.clone(), &prompt, size), Sampler::new(unedited, &[], size));
        let mut output = Vec::new();
        for position in 0..12 {
            let edited: Vec<_> = (0..).zip(&logits).map(|(t, &l)| edit(t, l, &params, &prompt, &output)).collect();
            let expected = draws.plain_draw(position).unwrap().pick(&edited, &mut scratch).unwrap();
            assert_eq!(sampler.sample(&logits, &mut scratch), Ok(expected), "case {case} at {position}");
            assert!(sampler.plain_draw(position).is_none() || edited == logits);
            sampler.push(expected);
            output.push(expected);
        }
    }
}

fn edit(token: u32, mut logit: f32, params: &SamplingParams, prompt: &[u32], output: &[u32]) -> f32 {
    let count = output.iter().filter(|&&other| other == token).count();
    if count > 0 || prompt.contains(&token) {
        logit = if logit > 0.0 { logit / params.repetition_penalty } else { logit * params.repetition_penalty };
    }
    logit -= params.frequency_penalty * count as f32;
    logit -= params.presence_penalty * count.min(1) as f32;
    logit = params.logit_bias.iter().filter(|bias| bias.0 == token).fold(logit, |logit, bias| logit + bias.1);
    let forbidden = params.allowed_token_ids.as_ref().is_some_and(|allowed| !allowed.contains(&token));
    let early = output.len() < params.min_tokens && params.stop_token_ids.contains(&token);
    if forbidden || early { f32::NEG_INFINITY } else { logit }
}

#[test]
fn logprobs_are_the_log_softmax() {
    let (mut random, mut scratch) = (Rng::with_seed(3), Scratch::default());
    for _ in 0..500 {
        let logits = random_logits(&mut random);
        let size = logits.len() as u32;
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let mut order: Vec<u32> = (0..size).collect();
        order.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
        let token_ids = (0..random.usize(1..50)).map(|_| random.u32(..size)).chain([order[0]]).collect();
        let params = LogprobParams { top: random.usize(..=20), token_ids };
        let token = order[random.usize(..order.len().min(30))];

        let report = params.score(&logits, token, &mut scratch).unwrap();
        let (top, requested) = (&report.alternatives.top, &report.alternatives.requested);
        assert!(top.iter().map(|entry| &entry.token).eq(order.iter().take(params.top)));
        assert!(requested.iter().map(|entry| &entry.token).eq(&params.token_ids));
        assert_eq!(report.actual.token, token);
        for entry in top.iter().chain(requested).chain([&report.actual]) {
            let logit = logits[entry.token as usize];
            assert!((f64::from(entry.logprob) - (f64::from(logit) - log_total)).abs() < 1e-5);
            assert_eq!(entry.rank as usize, 1 + logits.iter().filter(|&&other| other > logit).count());
            assert!(entry.token != token || *entry == report.actual);
        }
        assert_eq!(params.alternatives(&logits, &mut scratch).unwrap(), report.alternatives);
    }
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let (sampler, mut scratch) = (Sampler::new(SamplingParams::default(), &[], 100), Scratch::default());
    for (bad, index) in [(f32::NAN, 0), (f32::NAN, 37), (f32::NAN, 99), (f32::INFINITY, 5)] {
        let mut logits = [1.0; 100];
        logits[index] = bad;
        assert_eq!(sampler.sample(&logits, &mut scratch), Err(NotFinite));
        assert_eq!(LogprobParams::default().score(&logits, 1, &mut scratch), Err(NotFinite));
    }
}
