//! Prometheus metrics, with vLLM's names, labels and buckets. As there, each choice counts as a request.

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use russet_engine::DraftCounts;

use crate::Service;
use crate::pace::Pace;

const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];

/// How a choice ended, in vLLM's words.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Stop,
    Length,
    Abort,
    Error,
}

/// What is measured of requests. The engine's own counters are read when the metrics are.
pub(crate) struct Metrics {
    registry: Registry,
    /// By [`Ending`].
    endings: [Counter; 4],
    pub(crate) refusals: Counter,
    pub(crate) prompt_tokens: Counter,
    pub(crate) cached_tokens: Counter,
    pub(crate) first_token: Histogram,
    pub(crate) between_tokens: Histogram,
    pub(crate) per_token: Histogram,
    pub(crate) whole: Histogram,
    pub(crate) queue: Histogram,
    pub(crate) prefill: Histogram,
    pub(crate) decode: Histogram,
    pub(crate) inference: Histogram,
    pub(crate) prompt_length: Histogram,
    pub(crate) output_length: Histogram,
    pub(crate) longest_output: Histogram,
    pub(crate) pace: Pace,
}

impl Metrics {
    pub(crate) fn new(model_name: &str, context_length: usize) -> Self {
        let mut registry = labelled(model_name);
        let by_reason = Family::<_, Counter>::default();
        let endings = ["stop", "length", "abort", "error"]
            .map(|name| by_reason.get_or_create_owned(&[("finished_reason", name)]));
        registry.register("vllm:request_success", "Choices that have ended", by_reason);
        let [refusals, prompt_tokens, cached_tokens] = [
            ("russet:overload_refusals", "Requests that were told to try again later"),
            ("vllm:prompt_tokens", "Prompt tokens read, cached ones included"),
            ("vllm:prompt_tokens_cached", "Those of them that came from the cache"),
        ]
        .map(|(name, help)| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        });
        let mut histogram = |name: &str, help: &str, buckets: &[f64]| {
            let histogram = Histogram::new(buckets.iter().copied());
            registry.register(format!("vllm:{name}"), help, histogram.clone());
            histogram
        };
        let lengths = length_buckets(context_length);
        Self {
            first_token: histogram(
                "time_to_first_token_seconds",
                "From arrival to the first token",
                FIRST_TOKEN_SECONDS,
            ),
            between_tokens: histogram("inter_token_latency_seconds", "Between steps that give tokens", TOKEN_SECONDS),
            per_token: histogram("request_time_per_output_token_seconds", "Mean time for a token", TOKEN_SECONDS),
            whole: histogram("e2e_request_latency_seconds", "From arrival to the end", REQUEST_SECONDS),
            queue: histogram("request_queue_time_seconds", "From admission to running", REQUEST_SECONDS),
            prefill: histogram("request_prefill_time_seconds", "From running to the first token", REQUEST_SECONDS),
            decode: histogram("request_decode_time_seconds", "From the first token to the last", REQUEST_SECONDS),
            inference: histogram("request_inference_time_seconds", "Prefill and decoding together", REQUEST_SECONDS),
            prompt_length: histogram("request_prompt_tokens", "Tokens in a prompt", &lengths),
            output_length: histogram("request_generation_tokens", "Tokens in an output", &lengths),
            longest_output: histogram(
                "request_max_num_generation_tokens",
                "Tokens in a prompt's longest output",
                &lengths,
            ),
            pace: Pace::default(),
            registry,
            endings,
            refusals,
            prompt_tokens,
            cached_tokens,
        }
    }

    pub(crate) fn count_ending(&self, ending: Ending) {
        self.endings[ending as usize].inc();
    }
}

fn labelled(model_name: &str) -> Registry {
    Registry::with_labels(
        [("model_name".into(), model_name.to_owned().into()), ("engine".into(), "0".into())].into_iter(),
    )
}

/// 1, 2, 5, 10, 20 and so on, up to `most`.
fn length_buckets(most: usize) -> Vec<f64> {
    let bounds = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    bounds.take_while(|&bound| bound <= most as f64).collect()
}

impl Service {
    /// The media type of [`metrics`](Self::metrics).
    pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// The metrics of all requests so far and of the present load, as text for Prometheus.
    pub fn metrics(&self) -> String {
        let (counters, mut engine) = (self.counters(), labelled(&self.info().name));
        let usage = counters.running_bytes as f64 / self.0.engine.capabilities().cache_bytes as f64;
        for (name, help, value) in [
            ("vllm:num_requests_running", "Choices that are running", counters.running as f64),
            ("vllm:num_requests_waiting", "Choices that are waiting to run", counters.waiting as f64),
            (
                "vllm:kv_cache_usage_perc",
                "The share of the cache that running choices hold, from 0 to 1",
                usage.min(1.0),
            ),
            ("russet:num_requests_paused", "Choices that wait for their client to read", counters.paused as f64),
            ("russet:cache_used_bytes", "Cache memory in use, the prefix cache included", counters.used_bytes as f64),
        ] {
            engine.register(name, help, ConstGauge::new(value));
        }
        let drafters = [counters.grammar, counters.lookup, counters.mtp, counters.draft_model];
        let drafts = |pick: fn(&DraftCounts) -> u64| drafters.iter().map(pick).sum::<u64>();
        for (name, help, value) in [
            ("vllm:generation_tokens", "Tokens generated", counters.generated_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache", counters.prompt_tokens),
            ("vllm:prefix_cache_hits", "Those of them that were found", counters.cached_tokens),
            ("vllm:num_preemptions", "Times that a running choice gave up its memory", counters.preemptions),
            ("vllm:spec_decode_num_drafts", "Runs of guessed tokens that were checked", drafts(|runs| runs.steps)),
            ("vllm:spec_decode_num_draft_tokens", "Tokens guessed", drafts(|runs| runs.drafted)),
            ("vllm:spec_decode_num_accepted_tokens", "Those of them that were right", drafts(|runs| runs.accepted)),
            ("russet:failed_steps", "Steps of the model that failed", counters.failed_steps),
        ] {
            engine.register(name, help, ConstCounter::new(value));
        }
        let mut text = String::new();
        let written =
            [&engine, &self.0.metrics.registry].into_iter().try_for_each(|own| encode_registry(&mut text, own));
        written.and_then(|()| encode_eof(&mut text)).expect("a string takes any text");
        text
    }
}
