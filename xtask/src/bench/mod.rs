//! `cargo xtask bench`: Russet beside its peer and the machine's limits.

mod chart;
mod docs;
mod features;
mod limit;
mod markdown;
mod measure;
mod models;
mod peer;
mod plan;
mod random;
mod results;
mod shape;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::{self, available_parallelism};
use std::{env, io};

use anyhow::{Result, bail, ensure};
use clap::{ValueEnum, value_parser};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use self::limit::Ceilings;
pub use self::limit::Precision;
use self::markdown::{number, spread};
use self::measure::Bench;
pub use self::models::{checkpoint, mlx_python};
use self::peer::Peer;
use self::plan::{Model, Plan, Suite};
use self::results::{Results, Row, Spread, Table};
use crate::profile::Profile;
use crate::shell::{output, root, target};

/// The arguments of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Options {
    /// The suites to run, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "serving")]
    suite: Vec<Suite>,
    /// Run only these of the suites' workloads or shapes, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    workload: Vec<String>,
    /// How often to measure each figure
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// Bits a weight [default: 4, and bf16 for the vision suite]
    #[arg(long)]
    precision: Option<Precision>,
    /// Hold Russet and the peer to a lower instruction set
    #[arg(long)]
    isa: Option<Isa>,
    /// Measure Russet alone, and leave the docs as they are
    #[arg(long)]
    no_peer: bool,
    /// Leave the docs as they are
    #[arg(long)]
    no_docs: bool,
    /// Measure this binary instead of building one, and leave the docs as they are
    #[arg(long, value_name = "PATH")]
    russet: Option<PathBuf>,
    /// Send the features suite's requests with this binary, where that of --russet is too old to
    #[arg(long, value_name = "PATH", requires = "russet")]
    driver: Option<PathBuf>,
}

impl Options {
    fn chooses(&self, workload: &str) -> bool {
        self.workload.is_empty() || self.workload.iter().any(|chosen| chosen == workload)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Isa {
    Avx2,
}

/// What both servers run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Device {
    Cpu,
    Avx2,
    Mlx,
}

impl Device {
    fn label(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Avx2 => "CPU held to AVX2",
            Self::Mlx => "MLX",
        }
    }

    fn peer(self) -> &'static str {
        if self == Self::Mlx { "mlx_lm.server" } else { "llama.cpp" }
    }

    /// Russet's flags. Everything else is left at its default.
    fn flags(self) -> &'static [&'static str] {
        if self == Self::Avx2 { &["--isa", "avx2"] } else { &[] }
    }
}

/// Prepares everything first, so that nothing is built or downloaded between measurements.
pub fn bench(options: &Options) -> Result<()> {
    let device = match options.isa {
        Some(Isa::Avx2) if cfg!(all(target_os = "linux", target_arch = "x86_64")) => Device::Avx2,
        Some(Isa::Avx2) => bail!("--isa avx2 needs Linux on x86-64"),
        None if cfg!(all(target_os = "macos", target_arch = "aarch64")) => Device::Mlx,
        None => Device::Cpu,
    };
    let plans = plans(options, device)?;
    let peer = |plan: &Plan| (plan.has_peer() && !options.no_peer).then(|| Peer::prepare(device, plan)).transpose();
    let peers = plans.iter().map(peer).collect::<Result<Vec<_>>>()?;
    let model = |plan: &Plan| match plan.model {
        Model::Text => checkpoint(plan.precision),
        Model::Vision => models::vision_checkpoint(),
        Model::Random(shape) => random::checkpoint(&shape),
    };
    let models = plans.iter().map(model).collect::<Result<Vec<_>>>()?;
    let russet = options.russet.clone().map_or_else(|| Profile::Release.russet(), Ok)?;

    let json = target().join("bench/results.json");
    let mut results = Results::default();
    let updates_docs = !(options.no_docs || options.no_peer || options.russet.is_some());
    let mut publish = |table| {
        results.update(table);
        docs::save(&json, &results)?;
        if updates_docs { docs::record(&root().join("docs"), &results) } else { Ok(()) }
    };
    if options.suite.contains(&Suite::Features) && features::names().any(|name| options.chooses(name)) {
        publish(measure_features(options, device, &russet)?)?;
    }
    for ((plan, model), peer) in plans.iter().zip(&models).zip(&peers) {
        measure(&Bench { plan, device, russet: &russet, model, peer: peer.as_ref() }, options.rounds, &mut publish)?;
    }
    results.tables.iter().for_each(|table| println!("\n{}", markdown::table(table)));
    eprintln!("Every round's figures are in {}", json.display());
    Ok(())
}

fn plans(options: &Options, device: Device) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for suite in &options.suite {
        let precision = suite.only_precision().or(options.precision).unwrap_or(Precision::Four);
        ensure!(
            options.precision.is_none_or(|asked| asked == precision),
            "the {} suite has weights only in {}; leave out --precision",
            format!("{suite:?}").to_lowercase(),
            precision.label()
        );
        plans.extend(suite.plans(device, precision));
    }
    let mut known: Vec<&str> = plans.iter().flat_map(|plan| &plan.cases).map(|case| case.name).collect();
    known.extend(plans.iter().filter_map(Plan::random_shape));
    known.extend(features::names().filter(|_| options.suite.contains(&Suite::Features)));
    known.sort_unstable();
    known.dedup();
    if let Some(unknown) = options.workload.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("the chosen suites have no workload `{unknown}`; they have {}", known.join(", "));
    }
    let chosen = |name: &str| options.chooses(name);
    for plan in plans.iter_mut().filter(|plan| !plan.random_shape().is_some_and(chosen)) {
        plan.cases.retain(|case| chosen(case.name));
    }
    plans.retain(|plan| !plan.cases.is_empty());
    Ok(plans)
}

/// Publishes the table after each round, so that an interrupted run keeps the rounds that it finished.
fn measure(bench: &Bench<'_>, rounds: u8, mut publish: impl FnMut(Table) -> Result<()>) -> Result<()> {
    let plan = bench.plan;
    let mut table = Table { title: plan.title.clone(), baseline: plan.baseline.map(Into::into), rows: Vec::new() };
    let mut probes = Vec::new();
    warm_file_cache(bench.model)?;
    for round in 1..=rounds {
        eprintln!("== {}: round {round} of {rounds}", plan.title);
        warn_if_busy();
        let ceilings = measure::ceilings(bench.russet, bench.device)?;
        probes.extend(ceilings);
        bench.round(round % 2 == 1, ceilings.as_ref(), |row| {
            eprintln!("{}", progress(&row));
            table.add(row);
        })?;
        let source = source(round, &probes, plan.precision)?;
        table.rows.iter_mut().for_each(|row| row.source.clone_from(&source));
        publish(table.clone())?;
    }
    Ok(())
}

fn measure_features(options: &Options, device: Device, russet: &Path) -> Result<Table> {
    let suite = features::Suite::start(device, russet, options.driver.as_deref().unwrap_or(russet))?;
    warn_if_busy();
    let ceilings = measure::ceilings(russet, device)?;
    let mut table = suite.measure(|name| options.chooses(name), options.rounds, ceilings.as_ref())?;
    let source = source(options.rounds, ceilings.as_slice(), Precision::Four)?;
    table.rows.iter_mut().for_each(|row| row.source.clone_from(&source));
    Ok(table)
}

/// llama.cpp's threads spin at barriers, so it loses far more than its share to other work, which flatters Russet.
fn warn_if_busy() {
    let mut system = System::new();
    system.refresh_cpu_usage();
    thread::sleep(sysinfo::MINIMUM_CPU_UPDATE_INTERVAL);
    system.refresh_cpu_usage();
    let percent = system.global_cpu_usage();
    if percent > 15.0 {
        eprintln!("warning: other programs use {percent:.0}% of the processor, so this round will mislead");
    }
}

fn warm_file_cache(model: &Path) -> Result<()> {
    for entry in fs::read_dir(model)? {
        let path = entry?.path();
        if path.is_file() {
            io::copy(&mut File::open(path)?, &mut io::sink())?;
        }
    }
    Ok(())
}

fn progress(row: &Row) -> String {
    if let Some((column, cell)) = row.column.as_ref().zip(markdown::cell(row)) {
        return format!("{} ({column}): {cell}", row.label);
    }
    let sample = row.samples[0];
    let comparison = sample.baseline.map(|baseline| format!(", against {}", number(baseline)));
    let ratio = sample.ratio.map(|ratio| format!(" ({}×)", number(ratio)));
    let share = sample.share.map(|share| format!(", {share:.0}% of the limit"));
    let notes: String = comparison.into_iter().chain(ratio).chain(share).collect();
    format!("{}: {} {}{notes}", row.label, number(sample.russet), row.unit)
}

/// The command, the machine, and the ceilings that it had.
fn source(rounds: u8, probes: &[Ceilings], precision: Precision) -> Result<String> {
    let command = env::args().skip(1).collect::<Vec<_>>().join(" ");
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let processor = system.cpus().first().map_or("an unknown processor", |cpu| cpu.brand().trim());
    let (threads, date) = (available_parallelism()?, output(Command::new("date").arg("+%F"))?);
    let rounds = if rounds == 1 { "one round".into() } else { format!("{rounds} rounds") };
    let mut source = format!("`cargo xtask {command}`, {rounds} on {processor} with {threads} threads, {date}.");
    let memory = Spread::of(probes.iter().map(|probe| probe.memory_gb_per_s));
    let arithmetic = Spread::of(probes.iter().map(|probe| probe.arithmetic(precision)));
    if let Some((memory, arithmetic)) = memory.zip(arithmetic) {
        source += &format!(" Ceilings: memory {} GB/s, arithmetic {} Gop/s.", spread(memory), spread(arithmetic));
    }
    Ok(source)
}
