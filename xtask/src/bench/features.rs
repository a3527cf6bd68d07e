//! The features suite: what each feature and interface costs, beside the plain request.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use super::limit::{Ceilings, Precision};
use super::measure::{json_lines, serve};
use super::results::{Row, Sample, Table, Target};
use super::shape::SMOLLM2_135M;
use super::{Device, models};
use crate::server::Server;

/// How much longer than its arithmetic requires a feature may take.
pub const BOUND: f64 = 1.1;

/// Enough to fill both text servers' prefix caches. While one grows, first uses of memory swamp any feature's cost.
const FILLING_ROUNDS: u8 = 9;

/// What answers a case's requests.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    /// The server that also answers the plain ones. It does not speculate, which would blur the comparison.
    Text,
    Speculating,
    Vision,
    Library,
}

/// What `--workload` calls a row, its label, the arguments of `russet bench`, and whether it has long prompts too.
type Case = (&'static str, &'static str, &'static str, Subject, bool);

/// Rows with the same prompt are neighbours, so that the cache still has it.
const CASES: [Case; 34] = {
    use Subject::{Library, Speculating, Text, Vision};
    [
        ("text", "Text", "text", Text, true),
        ("unstreamed", "Not streamed", "unstreamed", Text, true),
        ("top-p", "Top-p", "top-p", Text, false),
        ("filters", "Top-k, top-p and min-p", "filters", Text, true),
        ("penalties", "Three penalties, 300 biases", "penalties", Text, true),
        ("stops", "64 stop strings", "stops", Text, true),
        ("choices", "`n` of 4", "choices", Text, true),
        ("schema", "A schema of 200 fields", "schema", Text, true),
        ("new-schema", "The same, never seen before", "new-schema", Text, false),
        ("regex", "A regular expression", "regex", Text, true),
        ("grammar", "A recursive grammar", "grammar", Text, true),
        ("logprobs", "20 logprobs a token", "logprobs", Text, true),
        ("sglang", "`/generate`", "text --api sglang", Text, true),
        ("sglang-logprobs", "`/generate`: 20 logprobs", "logprobs --api sglang", Text, false),
        ("prompt-logprobs", "`/generate`: 20 prompt logprobs", "prompt-logprobs --api sglang", Text, true),
        ("score", "`/v1/score`: 64 items", "score --api sglang", Text, true),
        ("grpc", "gRPC", "text --grpc", Text, true),
        ("grpc-logprobs", "gRPC: 20 logprobs", "logprobs --grpc", Text, false),
        ("library", "The library, in `russet bench`", "text", Library, true),
        ("speculation", "Speculation that cannot help", "text", Speculating, true),
        ("salt", "`cache_salt`", "salt", Text, true),
        ("languages", "20 languages and emoji", "languages", Text, true),
        ("code", "Code", "code", Text, true),
        ("chat", "Chat: 1 or 201 messages", "chat", Text, true),
        ("reasoning", "Chat: reasoning", "reasoning", Text, true),
        ("chat-logprobs", "Chat: 20 logprobs", "chat-logprobs", Text, false),
        ("responses", "Responses", "chat --api responses", Text, true),
        ("messages", "Messages", "chat --api messages", Text, true),
        ("tools", "Chat: 1 or 50 tools", "tools", Text, true),
        ("calls", "Chat: a required call", "calls", Text, true),
        ("responses-calls", "Responses: a required call", "calls --api responses", Text, false),
        ("messages-calls", "Messages: a required call", "calls --api messages", Text, false),
        ("grpc-calls", "gRPC: a required call", "calls --grpc", Text, false),
        ("images", "Chat: 1 or 16 known images", "images", Vision, true),
    ]
};

/// What `russet bench --feature` prints for each number of clients.
#[derive(Debug, Default, Deserialize)]
pub struct Report {
    pub clients: f64,
    pub shared_tokens: f64,
    pub new_tokens: f64,
    pub scored_tokens: f64,
    pub output_tokens: f64,
    pub seconds: Vec<f64>,
    pub plain_seconds: Vec<f64>,
    pub ratios: Vec<f64>,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    CASES.into_iter().map(|(name, ..)| name)
}

/// The servers, which last through all rounds because a long prompt takes seconds to compute.
pub struct Suite<'a> {
    device: Device,
    /// The binary that sends the requests, and whose library is timed.
    driver: &'a Path,
    /// Whether the servers are another binary.
    is_older: bool,
    model: String,
    text: Server,
    speculating: Server,
    vision: Server,
}

impl<'a> Suite<'a> {
    pub fn start(device: Device, russet: &Path, driver: &'a Path) -> Result<Self> {
        let (model, vision) = (models::small_checkpoint()?, models::untiled_vision_checkpoint()?);
        Ok(Self {
            device,
            driver,
            is_older: driver != russet,
            text: serve("russet-no-speculation", russet, &model, device, false)?,
            speculating: serve("russet", russet, &model, device, true)?,
            vision: serve("russet-vision", russet, &vision, device, false)?,
            model: model.display().to_string(),
        })
    }

    /// Measures the `chosen` rows. An older binary may refuse some, which are then left out.
    pub fn measure(&self, chosen: impl Fn(&str) -> bool, rounds: u8, ceilings: Option<&Ceilings>) -> Result<Table> {
        let title = format!("Features, 4 bits, {}", self.device.label());
        let mut table = Table { title, baseline: None, rows: Vec::new() };
        self.compare(("", "", "text", Subject::Speculating, false), false, FILLING_ROUNDS)?;
        for long in [false, true] {
            for case in CASES.into_iter().filter(|&(name, .., has_long)| chosen(name) && (has_long || !long)) {
                match self.compare(case, long, rounds) {
                    Ok(reports) => {
                        let rows = reports.iter().flat_map(|report| rows(case, long, report, ceilings));
                        table.rows.extend(rows.inspect(|row| eprintln!("{}", super::progress(row))));
                    }
                    Err(error) if self.is_older => eprintln!("warning: `{}` is left out: {error:#}", case.0),
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(table)
    }

    fn compare(&self, (_, _, arguments, subject, _): Case, long: bool, rounds: u8) -> Result<Vec<Report>> {
        let mut command = Command::new(self.driver);
        command.args(["bench", "--feature"]).args(arguments.split(' ')).args(long.then_some("--long"));
        command.args(["--rounds", &rounds.to_string()]);
        match subject {
            Subject::Text => command.args(["--url", &self.text.url()]),
            Subject::Vision => command.args(["--url", &self.vision.url()]),
            Subject::Speculating => command.args(["--url", &self.speculating.url(), "--beside", &self.text.url()]),
            Subject::Library => {
                let flags = ["--speculation", "off", "--log-level", "warn", "--beside", &self.text.url()];
                command.arg(&self.model).args(self.device.flags()).args(flags)
            }
        };
        json_lines(&mut command)
    }
}

/// A case's cell and, from the first case, the plain request's.
fn rows((name, label, ..): Case, long: bool, report: &Report, ceilings: Option<&Ceilings>) -> Vec<Row> {
    let clients = if report.clients < 64.0 { "1 client" } else { "64 clients" };
    let column = format!("{}, {clients}", if long { "Long" } else { "Short" });
    let row = |label, unit, target, samples| Row {
        column: Some(column.clone()),
        samples,
        ..Row::new(label, unit, target, Sample::default())
    };
    let own = report.seconds.iter().zip(&report.ratios);
    let own = own.map(|(&russet, &ratio)| Sample { russet, ratio: Some(ratio), ..Sample::default() });
    let own = row(label, "s", Some(Target::Cost(BOUND * SMOLLM2_135M.required_ratio(report))), own.collect());
    if name != CASES[0].0 {
        return vec![own];
    }
    let least = ceilings.map(|ceilings| SMOLLM2_135M.least_seconds(Precision::Four, ceilings, report));
    let plain = report.plain_seconds.iter().map(|seconds| Sample {
        russet: report.output_tokens / seconds,
        share: least.map(|least| 100.0 * least / seconds),
        ..Sample::default()
    });
    vec![row("The plain request", "tokens/s", None, plain.collect()), own]
}
