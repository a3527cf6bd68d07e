//! When things happened to a choice, by the engine's clock, so that a slow reader changes no measurement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::metrics::{Ending, Metrics};
use crate::{FinishReason, Usage};

/// One choice's times. Each is reported to the metrics as it becomes known.
#[derive(Clone)]
pub(crate) struct Timeline {
    metrics: Arc<Metrics>,
    arrived: Instant,
    admitted: Instant,
    started: Option<Instant>,
    /// Of the first output, and of the latest.
    outputs: Option<(Instant, Instant)>,
}

impl Timeline {
    /// For a choice that is admitted now.
    pub(crate) fn new(metrics: Arc<Metrics>, arrived: Instant) -> Self {
        Self { metrics, arrived, admitted: Instant::now(), started: None, outputs: None }
    }

    pub(crate) fn since_admission(&self, now: Instant) -> Duration {
        now - self.admitted
    }

    pub(crate) fn queue_time(&self) -> Option<Duration> {
        self.started.map(|started| started - self.admitted)
    }

    pub(crate) fn first_token_time(&self) -> Option<Duration> {
        self.outputs.map(|(first, _)| first - self.arrived)
    }

    /// The choice is running, as it may have been before.
    pub(crate) fn run(&mut self, now: Instant) {
        self.started.get_or_insert(now);
    }

    /// A token has come. Those of one step have the same time, and count as one output.
    pub(crate) fn output(&mut self, now: Instant, usage: &Usage) {
        match &mut self.outputs {
            Some((_, latest)) if *latest == now => {}
            Some((_, latest)) => {
                self.metrics.between_tokens.observe((now - std::mem::replace(latest, now)).as_secs_f64())
            }
            None => {
                self.outputs = Some((now, now));
                self.metrics.first_token.observe((now - self.arrived).as_secs_f64());
                self.metrics.prompt_tokens.inc_by(usage.prompt_tokens as u64);
                self.metrics.cached_tokens.inc_by(usage.cached_tokens as u64);
            }
        }
    }

    /// Returns the times from admission to the first token, and from that to the last. Without a token, the end stands
    /// for both.
    pub(crate) fn finish(&mut self, now: Instant, reason: &FinishReason, usage: &Usage) -> (Duration, Duration) {
        if self.outputs.is_none() {
            self.output(now, usage);
        }
        let (started, (first, last)) = (self.started.unwrap_or(now), self.outputs.unwrap_or((now, now)));
        let metrics = &*self.metrics;
        metrics.count_ending(if *reason == FinishReason::Length { Ending::Length } else { Ending::Stop });
        for (histogram, time) in [
            (&metrics.whole, now - self.arrived),
            (&metrics.queue, started - self.admitted),
            (&metrics.prefill, first - started),
            (&metrics.decode, last - first),
            (&metrics.inference, last - started),
            (&metrics.per_token, (last - first) / (usage.completion_tokens.max(2) - 1) as u32),
        ] {
            histogram.observe(time.as_secs_f64());
        }
        metrics.prompt_length.observe(usage.prompt_tokens as f64);
        metrics.output_length.observe(usage.completion_tokens as f64);
        metrics.pace.record(last - started);
        (first - self.admitted, last - first)
    }
}
