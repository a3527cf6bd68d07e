//! The long form of `tests/tests/soak`.

use anyhow::Result;
use clap::ValueEnum;

use crate::mlx::Source;
use crate::shell::{cargo, run};

/// What to soak, and for how long.
#[derive(clap::Args)]
pub struct Options {
    /// How long the load lasts. Comparing a sample with solo runs takes a tenth more.
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    /// The backend.
    #[arg(long, value_enum, default_value_t = Backend::Cpu)]
    backend: Backend,
    /// A hub id or folder with a chat template, in place of a tiny checkpoint.
    #[arg(long)]
    model: Option<std::path::PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Mlx,
}

impl Options {
    /// Builds the test, and runs it for the backend.
    pub fn run(self) -> Result<()> {
        let is_mlx = matches!(self.backend, Backend::Mlx);
        let mut command;
        if is_mlx && cfg!(target_os = "linux") {
            command = Source::locate()?.cargo("test")?;
            command.args(["--features", "russet-tests/mlx"]);
        } else {
            command = cargo();
            command.arg("test");
        }
        command.args(["--workspace", "--test", "soak", if is_mlx { "mlx" } else { "cpu" }, "--", "--nocapture"]);
        // A test runs in its package's folder, where a relative path would mean something else.
        command.envs(self.model.map(|model| ("SOAK_MODEL", model.canonicalize().unwrap_or(model))));
        run(command.env("SOAK_SECONDS", self.seconds.to_string()))
    }
}
