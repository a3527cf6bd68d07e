//! Development tasks, run as `cargo xtask TASK`.

#![forbid(unsafe_code)]

mod bench;
mod ci;
mod clients;
mod cross;
mod dist;
mod fuzz;
mod install;
mod mlx;
mod operations;
mod package;
mod page;
mod profile;
mod python;
mod server;
mod shell;
mod soak;

use std::process::ExitCode;

use clap::Parser;

use crate::profile::Profile;
use crate::shell::target;

/// Russet's development tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a cargo command on Linux with MLX set up, as in `cargo xtask mlx run --features mlx -- serve`.
    Mlx(mlx::Cargo),
    /// Compare the MLX calls and the host time of a decode step with mlx-lm's.
    MlxSteps(mlx::Steps),
    /// Type-check the Apple build, and test the NEON kernels under an emulator.
    Cross,
    /// Run every check, installing what is missing.
    Ci {
        /// Run only these checks.
        steps: Vec<ci::Step>,
    },
    /// Put 200 clients on a small server for ten minutes, with disconnects and failing steps.
    Soak(soak::Options),
    /// Measure Russet beside its peer and the machine's limits, and update docs/performance.md.
    Bench(bench::Options),
    /// Build a release, and pack it for this platform under target/dist.
    Dist,
    /// Retake docs/page.png, in a conversation with a real model.
    Screenshot,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Mlx(command) => command.run(),
        Task::MlxSteps(steps) => steps.run(),
        Task::Cross => cross::apple().and_then(|()| cross::neon()),
        Task::Ci { steps } => ci::check(&steps),
        Task::Soak(options) => options.run(),
        Task::Bench(options) => bench::bench(&options),
        Task::Dist => dist::pack(Profile::Release, &target().join("dist")).map(|file| println!("{}", file.display())),
        Task::Screenshot => page::screenshot(),
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
