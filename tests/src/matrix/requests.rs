//! Requests that suit any tiny checkpoint.

use std::sync::Arc;

use russet_checkpoint::{Checkpoint, Image};
use russet_engine::{LogprobParams, PromptLogprobParams, Request, RequestImage, SamplingParams};

use crate::pictures::png;
use crate::vision::prepare;

/// Every token of the requests is below this, so they suit any checkpoint.
const TOKENS: u32 = 384;

/// `length` ordinary tokens. Those of one `topic` are prefixes of each other.
pub fn prompt(topic: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(topic);
    (0..length).map(|_| random.u32(20..TOKENS)).collect()
}

/// Sixteen requests that differ in every parameter, generate up to `max_tokens`, and share prefixes in several ways.
///
/// One prompt has `longest` tokens. Many end just short of 64, where both backends reserve more.
pub fn mixed_requests(longest: usize, max_tokens: usize) -> Vec<Request> {
    let plain = SamplingParams::default;
    let branch = |shared, topic, own| [prompt(0, shared), prompt(topic, own)].concat();
    let stops = || (0..TOKENS).step_by(9).collect::<Vec<_>>();
    let cases = [
        (prompt(0, 62), SamplingParams { temperature: 0.0, ..plain() }),
        (prompt(1, 63), SamplingParams { temperature: 1.5, ..plain() }),
        (branch(40, 2, 21), SamplingParams { top_k: 40, top_p: 0.95, ..plain() }),
        (prompt(3, 60), SamplingParams { temperature: 0.7, top_p: 0.8, ..plain() }),
        (prompt(4, 1), SamplingParams { min_p: 0.05, ..plain() }),
        (prompt(0, 62), SamplingParams { repetition_penalty: 1.3, ..plain() }),
        (branch(17, 6, 44), SamplingParams { frequency_penalty: 0.8, presence_penalty: 0.4, ..plain() }),
        (prompt(7, 9), SamplingParams { logit_bias: vec![(30, 4.0), (31, -100.0)], ..plain() }),
        (prompt(8, 33), SamplingParams { allowed_token_ids: Some((40..43).collect()), ..plain() }),
        (
            prompt(9, 5),
            SamplingParams { stop_token_ids: stops(), min_tokens: 3, logit_bias: vec![(27, 100.0)], ..plain() },
        ),
        (prompt(0, longest), SamplingParams { top_k: 5, stop_token_ids: stops(), ..plain() }),
        (prompt(11, 64), SamplingParams { choice: 0, ..plain() }),
        (prompt(11, 64), SamplingParams { choice: 1, ..plain() }),
        (prompt(0, 70), plain()),
        (branch(64, 14, 6), plain()),
        (branch(64, 15, 3), plain()),
    ];
    let request = |(index, (prompt, sampling)): (usize, (Vec<u32>, SamplingParams))| {
        let params = LogprobParams { top: index % 6, token_ids: (100..100 + index as u32 % 4).collect() };
        let start = [(3, 0), (6, 30), (13, 0), (14, 64)].into_iter().find(|case| case.0 == index).map(|case| case.1);
        Request {
            prompt: prompt.into(),
            max_tokens: if index >= 13 { 0 } else { max_tokens - index % 4 * max_tokens / 8 },
            sampling: SamplingParams { seed: index.min(11) as u64, ..sampling },
            prompt_logprobs: start.map(|start| PromptLogprobParams { start, params: params.clone() }),
            logprobs: (![4, 13].contains(&index)).then_some(params),
            resume_points: vec![17, 40, 58],
            cache_salt: [5, 6, 15].contains(&index).then(|| "salt".into()),
            ..Request::default()
        }
    };
    cases.into_iter().enumerate().map(request).collect()
}

/// A request with logprobs, at temperature zero.
pub fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let sampling = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
    let logprobs = Some(LogprobParams { top: 2, token_ids: Vec::new() });
    Request { prompt: prompt.into(), max_tokens, sampling, logprobs, ..Request::default() }
}

/// A red and a blue image of one size, and a yellow one of another.
pub fn three_images(checkpoint: &Checkpoint) -> [Arc<Image>; 3] {
    [(200, 150, 0), (200, 150, 1), (70, 130, 2)]
        .map(|(width, height, seed)| prepare(checkpoint, &png(width, height, seed)))
}

/// A [`greedy`] request whose prompt has `images` between `texts`, of which there is one more.
pub fn illustrated(checkpoint: &Checkpoint, texts: &[Vec<u32>], images: &[&Arc<Image>], max_tokens: usize) -> Request {
    let image_token = checkpoint.vision().expect("the model takes images").image_token;
    let mut tokens = texts[0].clone();
    for (image, text) in images.iter().zip(&texts[1..]) {
        let frames = vec![vec![image_token; image.grid.frame_tokens()]; image.grid.frames()];
        tokens.extend(frames.join(&(TOKENS - 1)).iter().chain(text));
    }
    let images = images.iter().map(|&image| RequestImage::decoded(Arc::clone(image))).collect();
    Request { images, ..greedy(tokens, max_tokens) }
}

/// Requests to go with [`mixed_requests`], which share images, text or both. One has `longest` tokens before its image.
pub fn image_requests(checkpoint: &Checkpoint, longest: usize, max_tokens: usize) -> Vec<Request> {
    let [red, blue, yellow] = &three_images(checkpoint);
    let ask = |texts: &[(u64, usize)], images: &[_]| {
        let texts: Vec<_> = texts.iter().map(|&(topic, length)| prompt(topic, length)).collect();
        illustrated(checkpoint, &texts, images, max_tokens)
    };
    let few = SamplingParams { allowed_token_ids: Some((40..43).collect()), ..SamplingParams::default() };
    let scored = PromptLogprobParams { start: 12, params: LogprobParams::default() };
    vec![
        ask(&[(0, 9), (20, 6)], &[red]),
        ask(&[(0, 9), (20, 6)], &[blue]),
        Request { sampling: few, ..ask(&[(0, 9), (21, 30)], &[red]) },
        ask(&[(0, 0), (0, 0), (22, 50), (0, 0)], &[yellow, red, yellow]),
        Request { prompt_logprobs: Some(scored), ..ask(&[(0, 9), (23, 4)], &[yellow]) },
        ask(&[(0, longest), (24, 3)], &[blue]),
    ]
}
