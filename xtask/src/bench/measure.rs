//! One round of a plan: fresh servers, and each case on one side and then the other.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Device;
use super::limit::Ceilings;
use super::peer::Peer;
use super::plan::{Baseline, Figure, Kind, Plan};
use super::results::{Row, Sample, Target};
use super::shape::SMOLLM2_360M;
use crate::server::Server;
use crate::shell::output;

/// What a server may hold besides weights and cache.
const OVERHEAD_MB: f64 = 150.0;
/// The tokens of the warm-up request, rounded up to a block of the cache.
const WARM_TOKENS: f64 = 64.0;

/// What `russet bench --url` prints.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Report {
    pub tokens_per_s: f64,
    pub seconds: f64,
    pub first_token_s: f64,
    #[serde(default)]
    pub stream_tokens_per_s: f64,
    #[serde(default)]
    pub follow_up_s: f64,
    #[serde(default)]
    pub copied_share: f64,
    pub clients: f64,
    pub requests: f64,
    pub prompt_tokens: f64,
    pub distinct_prompt_tokens: Option<f64>,
    pub output_tokens: f64,
}

/// A figure of a [`Report`].
#[derive(Clone, Copy, Debug)]
pub enum Metric {
    Rate,
    StreamRate,
    FirstToken,
    /// The wait for the answer to a second question, against that for the first.
    FollowUp,
    Copied,
    PromptTokens,
}

impl Metric {
    fn read(self, report: &Report) -> f64 {
        match self {
            Self::Rate => report.tokens_per_s,
            Self::StreamRate => report.stream_tokens_per_s,
            Self::FirstToken => report.first_token_s,
            Self::FollowUp => 100.0 * report.follow_up_s / report.first_token_s,
            Self::Copied => 100.0 * report.copied_share,
            Self::PromptTokens => report.prompt_tokens,
        }
    }

    /// A wait is turned over to give a speed-up.
    fn ratio(self, russet: f64, baseline: f64) -> Option<f64> {
        match self {
            Self::Rate | Self::StreamRate => Some(russet / baseline),
            Self::FirstToken => Some(baseline / russet),
            Self::FollowUp | Self::Copied | Self::PromptTokens => None,
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Rate | Self::StreamRate => "tokens/s",
            Self::FirstToken => "s",
            Self::FollowUp => "% of that wait",
            Self::Copied => "%",
            Self::PromptTokens => "tokens",
        }
    }
}

/// Everything that a plan's rounds need, prepared.
pub struct Bench<'a> {
    pub plan: &'a Plan,
    pub device: Device,
    pub russet: &'a Path,
    pub model: &'a Path,
    pub peer: Option<&'a Peer>,
}

impl Bench<'_> {
    /// Measures every case once, and hands over each row, with its one sample, as soon as it is known.
    pub fn round(&self, russet_first: bool, ceilings: Option<&Ceilings>, mut record: impl FnMut(Row)) -> Result<()> {
        let russet = self.start_russet(self.plan.speculates)?;
        let mut without_speculation = None;
        let mut peers = BTreeMap::new();

        for case in &self.plan.cases {
            let Kind::Load { arguments, baseline, figures } = &case.kind else {
                self.footprint(&russet)?.into_iter().for_each(&mut record);
                continue;
            };
            let seed = fastrand::u64(..);
            let other = match (baseline, self.peer) {
                (Some(Baseline::Peer(setup)), Some(peer)) => {
                    if let Entry::Vacant(entry) = peers.entry(setup) {
                        self.load(entry.insert(peer.start(*setup)?), "--workload warmup", peer.load_arguments(), 0)?;
                    }
                    Some((&peers[setup], peer.load_arguments()))
                }
                (Some(Baseline::NoSpeculation), _) => {
                    let server = without_speculation.take().map_or_else(|| self.start_russet(false), Ok)?;
                    Some((&*without_speculation.insert(server), &[][..]))
                }
                _ => None,
            };
            let ours = || self.load(&russet, arguments, &[], seed);
            let theirs = || other.map(|(server, extra)| self.load(server, arguments, extra, seed));
            let (ours, theirs) = if russet_first {
                (ours()?, theirs().transpose()?)
            } else {
                let theirs = theirs().transpose()?;
                (ours()?, theirs)
            };
            figures.iter().for_each(|figure| record(self.row(figure, &ours, theirs.as_ref(), ceilings)));
        }
        Ok(())
    }

    fn start_russet(&self, speculates: bool) -> Result<Server> {
        let name = if speculates { "russet" } else { "russet-no-speculation" };
        let server = serve(name, self.russet, self.model, self.device, speculates)?;
        self.load(&server, "--workload warmup", &[], 0)?;
        Ok(server)
    }

    fn load(&self, server: &Server, arguments: &str, extra: &[&str], seed: u64) -> Result<Report> {
        let target = ["bench", "--url", &server.url(), "--seed", &seed.to_string()];
        json(Command::new(self.russet).args(target).args(arguments.split(' ')).args(extra))
            .context("the servers' logs are in target/logs")
    }

    fn row(&self, figure: &Figure, ours: &Report, theirs: Option<&Report>, ceilings: Option<&Ceilings>) -> Row {
        let Figure { label, metric, target } = figure;
        let (russet, baseline) = (metric.read(ours), theirs.map(|report| metric.read(report)));
        let ratio = baseline.and_then(|baseline| metric.ratio(russet, baseline));
        let limits = self.plan.model.shape().zip(ceilings);
        let share = limits.and_then(|(shape, it)| shape.share_of_limit(self.plan.precision, it, ours, *metric));
        let share = share.map(|share| 100.0 * share);
        Row::new(label, metric.unit(), *target, Sample { russet, baseline, ratio, share })
    }

    fn footprint(&self, server: &Server) -> Result<[Row; 3]> {
        let id = Pid::from_u32(server.process_id());
        let mut system = System::new();
        let mut usage_after = |pause| {
            thread::sleep(pause);
            let kinds = ProcessRefreshKind::nothing().with_cpu().with_memory();
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), true, kinds);
            let process = system.process(id).context("the server has ended")?;
            anyhow::Ok((Instant::now(), process.accumulated_cpu_time(), process.memory()))
        };
        let (start, busy_before_ms, _) = usage_after(Duration::from_millis(200))?;
        let (end, busy_ms, resident) = usage_after(Duration::from_secs(1))?;
        let idle_percent = 100.0 * (busy_ms - busy_before_ms) as f64 / (end - start).as_millis() as f64;

        let in_use = SMOLLM2_360M.active_bytes(self.plan.precision) + SMOLLM2_360M.state_bytes(WARM_TOKENS);
        let allowed_mb = in_use / 1e6 + OVERHEAD_MB;
        let row = |label, unit, most, russet| {
            Row::new(label, unit, Some(Target::AtMost(most)), Sample { russet, ..Sample::default() })
        };
        Ok([
            row("Ready after launch", "s", 1.0, server.start_time.as_secs_f64()),
            row("Resident after one request", "MB", allowed_mb, resident as f64 / 1e6),
            row("Processor use when idle", "% of a core", 0.0, idle_percent),
        ])
    }
}

/// The machine's limits right now. The probe knows nothing of a GPU.
pub fn ceilings(russet: &Path, device: Device) -> Result<Option<Ceilings>> {
    let probe = || json(Command::new(russet).args(["bench", "--ceilings"]).args(device.flags()));
    (device != Device::Mlx).then(probe).transpose()
}

pub fn serve(name: &str, russet: &Path, model: &Path, device: Device, speculates: bool) -> Result<Server> {
    let mut serve = Command::new(russet);
    serve.arg("serve").arg(model).args(device.flags()).args((!speculates).then_some("--speculation=off"));
    Server::start(name, serve)
}

pub fn json_lines<T: DeserializeOwned>(command: &mut Command) -> Result<Vec<T>> {
    let parse = |line| serde_json::from_str(line).with_context(|| format!("cannot read {line:?}"));
    output(command)?.lines().map(parse).collect()
}

fn json<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    json_lines(command)?.pop().context("the command printed nothing")
}
