//! Builds, tests and measures the MLX backend on Linux.

mod linux;
mod steps;

use anyhow::Result;

pub use self::linux::Source;
pub use self::steps::Steps;
use crate::shell::run;

/// A cargo command line.
#[derive(clap::Args)]
pub struct Cargo {
    /// Cargo's subcommand, such as `test` or `run`.
    subcommand: String,
    /// Its arguments, which should include `--features mlx`.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

impl Cargo {
    /// Sets MLX up, and runs the command with it.
    pub fn run(self) -> Result<()> {
        run(Source::locate()?.cargo(&self.subcommand)?.args(self.arguments))
    }
}

/// Lints the `mlx` feature, and runs the tests that have `mlx` in their names.
pub fn check() -> Result<()> {
    let source = Source::locate()?;
    let selection = ["--workspace", "--features", "russet-tests/mlx"];
    run(source.cargo("clippy")?.args(selection).args(["--all-targets", "--", "-D", "warnings"]))?;
    run(source.cargo("test")?.args(selection).args(["--tests", "mlx"]))
}
