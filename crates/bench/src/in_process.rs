//! Times a batch of prompts through the service, with no network between.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result};
use fastrand::Rng;
use futures_util::StreamExt;
use russet_service::{EventKind, ImageSource, Params, Prompt, Request, Service, Usage};

use crate::workload::words;
use crate::{median, picture};

const PROMPT_WORDS: usize = 8;

/// When a prompt's output began and ended, in seconds since the start.
#[derive(Clone, Copy, Default)]
struct Timing {
    first: Option<f64>,
    last: f64,
    tokens: usize,
}

pub struct Results {
    seconds: f64,
    usage: Usage,
    timings: Vec<Timing>,
}

/// Submits all prompts at once. Each runs to `max_tokens`, so that runs do the same work.
pub async fn run(
    service: &Service,
    prompts: usize,
    max_tokens: u32,
    image: Option<ImageSource>,
    seed: u64,
) -> Result<Results> {
    let mut random = Rng::with_seed(seed);
    let params = Params {
        max_tokens: Some(max_tokens.into()),
        temperature: Some(0.7),
        seed: Some(seed),
        ignore_eos: true,
        ..Params::default()
    };
    let request =
        Request::batch((0..prompts).map(|_| prompt(image.clone(), words(&mut random, PROMPT_WORDS))).collect(), params);
    let mut timings = vec![Timing::default(); prompts];

    let start = Instant::now();
    let mut generation = service.generate(request).await.context("cannot submit the prompts")?;
    while let Some(event) = generation.next().await.transpose()? {
        if let EventKind::Delta(delta) = event.kind {
            let timing = &mut timings[event.choice];
            timing.last = start.elapsed().as_secs_f64();
            timing.first.get_or_insert(timing.last);
            timing.tokens += delta.tokens.len();
        }
    }
    Ok(Results { seconds: start.elapsed().as_secs_f64(), usage: generation.usage(), timings })
}

fn prompt(image: Option<ImageSource>, text: String) -> Prompt {
    if image.is_some() { picture::question(image, text) } else { Prompt::Text(text) }
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, usage, timings } = self;
        let rate = |count: usize| count as f64 / seconds;
        writeln!(out, "Results:")?;
        writeln!(out, "  Total time: {seconds:.2}s")?;
        writeln!(out, "  Prompts: {}", timings.len())?;
        writeln!(out, "  Prompts/second: {:.2}", rate(timings.len()))?;
        writeln!(out, "  Total prompt tokens: {}", usage.prompt_tokens)?;
        writeln!(out, "  Total completion tokens: {}", usage.completion_tokens)?;
        writeln!(out, "  Total tokens: {}", usage.total_tokens())?;
        writeln!(out, "  Tokens/second: {:.2}", rate(usage.completion_tokens))?;
        writeln!(out, "  Throughput: {:.2} tok/s", rate(usage.total_tokens()))?;
        let first = median(timings.iter().filter_map(|timing| timing.first));
        write!(out, "  Time to first token: {:.1} ms (median)", first * 1e3)?;
        let gaps: Vec<f64> = timings.iter().filter_map(Timing::per_token).collect();
        if !gaps.is_empty() {
            write!(out, "\n  Time per token: {:.2} ms (median)", median(gaps) * 1e3)?;
        }
        Ok(())
    }
}

impl Timing {
    fn per_token(&self) -> Option<f64> {
        self.first.filter(|_| self.tokens > 1).map(|first| (self.last - first) / (self.tokens - 1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_the_lines_that_scripts_look_for() {
        let timings = vec![
            Timing { first: Some(0.1), last: 2.0, tokens: 11 },
            Timing { first: Some(0.3), last: 1.4, tokens: 11 },
        ];
        let usage = Usage { prompt_tokens: 16, completion_tokens: 22, ..Usage::default() };
        let expected = "Results:
  Total time: 2.00s
  Prompts: 2
  Prompts/second: 1.00
  Total prompt tokens: 16
  Total completion tokens: 22
  Total tokens: 38
  Tokens/second: 11.00
  Throughput: 19.00 tok/s
  Time to first token: 200.0 ms (median)
  Time per token: 150.00 ms (median)";
        assert_eq!(Results { seconds: 2.0, usage, timings }.to_string(), expected);
    }
}
