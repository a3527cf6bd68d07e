//! The least time that a machine's ceilings allow for a workload.

use clap::ValueEnum;
use serde::Deserialize;

use super::features;
use super::measure::{Metric, Report};
use super::shape::{Matrix, Role, Shape};

/// With an 8-bit scale for each 32 weights.
const MXFP4_BITS_PER_WEIGHT: f64 = 4.25;

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    #[value(name = "4")]
    Four,
    #[value(name = "8")]
    Eight,
    Bf16,
}

impl Precision {
    pub fn label(self) -> &'static str {
        match self {
            Self::Four => "4 bits",
            Self::Eight => "8 bits",
            Self::Bf16 => "bf16",
        }
    }

    /// With a 16-bit scale and bias for each 64 quantized weights.
    fn bits_per_weight(self) -> f64 {
        match self {
            Self::Four => 4.5,
            Self::Eight => 8.5,
            Self::Bf16 => 16.0,
        }
    }
}

/// What `russet bench --ceilings` prints.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Ceilings {
    pub memory_gb_per_s: f64,
    pub int8_gop_per_s: f64,
    pub bf16_gop_per_s: Option<f64>,
    pub f32_gop_per_s: f64,
}

impl Ceilings {
    /// The rate of the arithmetic that weights of this precision use, in Gop/s.
    pub fn arithmetic(&self, precision: Precision) -> f64 {
        match precision {
            Precision::Four | Precision::Eight => self.int8_gop_per_s,
            Precision::Bf16 => self.bf16_gop_per_s.unwrap_or(self.f32_gop_per_s),
        }
    }

    /// The least time for a step that reads `bytes` while it does `ops`.
    fn seconds(&self, precision: Precision, bytes: f64, ops: f64) -> f64 {
        (bytes / self.memory_gb_per_s).max(ops / self.arithmetic(precision)) / 1e9
    }
}

/// Two operations for each weight that a token uses.
fn ops(matrices: impl IntoIterator<Item = Matrix>) -> f64 {
    matrices.into_iter().map(|matrix| 2 * matrix.active_weights()).sum::<usize>() as f64
}

impl Shape {
    /// The matrices that a generated token passes through.
    fn matrices(&self) -> impl Iterator<Item = Matrix> {
        self.layers().flat_map(|layer| [layer.inputs, layer.outputs].concat()).chain([self.vocabulary("lm_head")])
    }

    fn output_token_ops(&self) -> f64 {
        ops(self.matrices())
    }

    /// Nothing reads a prompt token's result, so its work ends with the last layer's keys and values.
    fn prompt_token_ops(&self) -> f64 {
        let unused = self.layers().last().into_iter().flat_map(|layer| layer.outputs);
        self.output_token_ops() - ops(unused.chain([self.vocabulary("lm_head")]))
    }

    /// One token's attention over `context` others. Its operands have 16 bits, so each operation counts twice.
    fn attention_ops(&self, context: f64) -> f64 {
        2.0 * context * (4 * self.num_hidden_layers * self.num_attention_heads * self.head_dim) as f64
    }

    /// A feature's arithmetic over the plain request's. They differ only in the prompt tokens that need logits.
    pub fn required_ratio(&self, report: &features::Report) -> f64 {
        let prompts = report.new_tokens * (self.prompt_token_ops() + self.attention_ops(report.shared_tokens));
        let with_logits = |rows: f64| prompts + rows * (self.output_token_ops() - self.prompt_token_ops());
        with_logits(report.scored_tokens.max(report.clients)) / with_logits(report.clients)
    }

    /// The least time for replies to a cached prompt, whose keys and values a step reads once for all clients.
    pub fn least_seconds(&self, precision: Precision, ceilings: &Ceilings, report: &features::Report) -> f64 {
        let bytes = self.active_bytes(precision) + self.state_bytes(report.shared_tokens);
        let ops = report.clients * (self.output_token_ops() + self.attention_ops(report.shared_tokens));
        report.output_tokens / report.clients * ceilings.seconds(precision, bytes, ops)
    }

    /// The weights that one generated token reads.
    pub fn active_bytes(&self, precision: Precision) -> f64 {
        let bits = |role| match role {
            Role::Dense => precision.bits_per_weight(),
            Role::Router => Precision::Eight.bits_per_weight(),
            Role::Expert(_) => MXFP4_BITS_PER_WEIGHT,
        };
        self.matrices().map(|matrix| matrix.active_weights() as f64 * bits(matrix.role) / 8.0).sum()
    }

    /// The least time that the ceilings allow for what `metric` measures, over the time that it took.
    ///
    /// Prefill is bound by the matrices' arithmetic. A step that advances all clients is bound by that, or by reading
    /// the active weights and the clients' state once. The arithmetic of attention and of recurrences is left out, so
    /// long contexts cannot reach 1.
    pub fn share_of_limit(
        &self,
        precision: Precision,
        ceilings: &Ceilings,
        report: &Report,
        metric: Metric,
    ) -> Option<f64> {
        let ops_per_s = ceilings.arithmetic(precision) * 1e9;
        let prompt_tokens = report.distinct_prompt_tokens.unwrap_or(report.prompt_tokens);
        let prefill = prompt_tokens * self.prompt_token_ops() / ops_per_s;
        let turns = report.requests / report.clients;
        let cached_tokens = (prompt_tokens + report.output_tokens / 2.0) / turns;
        let step_bytes =
            self.active_bytes(precision) + report.clients * self.state_bytes(cached_tokens / report.clients);
        let step = ceilings.seconds(precision, step_bytes, report.clients * self.output_token_ops());
        let steps = (report.output_tokens - report.requests) / report.clients;
        match metric {
            Metric::StreamRate => Some(step * report.stream_tokens_per_s),
            Metric::FirstToken => Some(prefill / turns / report.first_token_s),
            Metric::Rate => Some((prefill + steps * step) / report.seconds),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::shape::*;
    use super::*;

    #[test]
    fn shapes_have_the_published_sizes() {
        let billions = |shape: Shape| (shape.output_token_ops() / 2e7).round() / 100.0;
        assert_eq!([SMOLLM2_360M, LLAMA_1B, QWEN3_4B, QWEN3_5_08B].map(billions), [0.36, 1.24, 4.02, 0.75]);
        assert_eq!(billions(Shape { num_hidden_layers: 24, ..GPT_OSS_20B_CUT }), 3.61);
        assert_eq!((SMOLLM2_360M.active_bytes(Precision::Four) / 1e6).ceil(), 204.0);
        assert_eq!(SMOLLM2_360M.state_bytes(1.0), 40.0 * 1024.0);
    }

    #[test]
    fn only_logits_for_prompt_tokens_add_to_a_features_arithmetic() {
        let reply = features::Report { clients: 64.0, shared_tokens: 8000.0, ..features::Report::default() };
        assert_eq!(SMOLLM2_135M.required_ratio(&reply), 1.0);
        // 134.5 million weights, of which a prompt token skips the 28.3 of the output matrix and 3.0 of the last layer.
        let scored = features::Report { clients: 1.0, new_tokens: 1e6, scored_tokens: 1e6, ..Default::default() };
        assert_eq!((SMOLLM2_135M.required_ratio(&scored) * 100.0).round(), 130.0);
    }

    #[test]
    fn recurrent_state_does_not_grow() {
        // 18 layers of 16 matrices of 128 by 128 and 3 rows of 6,144, and 6 layers of 2 heads of 256.
        assert_eq!(QWEN3_5_08B.state_bytes(0.0), 18.0 * (1024.0 + 72.0) * 1024.0);
        assert_eq!(QWEN3_5_08B.state_bytes(1.0) - QWEN3_5_08B.state_bytes(0.0), 12.0 * 1024.0);
    }

    #[test]
    fn one_stream_is_bound_by_memory_and_a_batch_by_arithmetic() {
        let ceilings =
            Ceilings { memory_gb_per_s: 40.0, int8_gop_per_s: 800.0, bf16_gop_per_s: None, f32_gop_per_s: 1.0 };
        let percent = |report, metric| {
            (100.0 * SMOLLM2_360M.share_of_limit(Precision::Four, &ceilings, &report, metric).unwrap()).round()
        };
        let one = Report { clients: 1.0, requests: 1.0, output_tokens: 1.0, ..Report::default() };
        // 100 steps of 204 MB in a second, of 40 GB.
        assert_eq!(percent(Report { stream_tokens_per_s: 100.0, ..one }, Metric::StreamRate), 51.0);
        // 1,000 tokens of 0.61 Gop in a second, of 800 Gop.
        assert_eq!(percent(Report { prompt_tokens: 1000.0, seconds: 1.0, ..one }, Metric::Rate), 77.0);
        // 10 steps of 50 tokens of 0.72 Gop in a second.
        let batch = Report { clients: 50.0, requests: 50.0, output_tokens: 550.0, seconds: 1.0, ..one };
        assert_eq!(percent(batch, Metric::Rate), 45.0);
    }
}
