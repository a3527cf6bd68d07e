//! Every check that a change must pass.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::install::conda;
use crate::shell::{cargo, root, run};
use crate::{clients, cross, fuzz, mlx, operations, package, page, python};

/// One check. They run in this order.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Step {
    /// rustfmt
    Fmt,
    /// ruff and mypy on all Python
    Python,
    /// actionlint on the GitHub workflow
    Workflow,
    /// clippy on all targets, with warnings as errors
    Clippy,
    /// rustdoc, with warnings as errors
    Doc,
    /// All Rust tests on the default backend
    Test,
    /// The openai and anthropic SDKs, lm-eval, grpcurl and the load generator against the real binary
    Clients,
    /// schemathesis against `/openapi.json`
    Fuzz,
    /// The page at `/`, in headless Chromium
    Page,
    /// The archive and the packaged crates, used from outside
    Package,
    /// Metrics, logs, and two replicas behind smg and vllm-router
    Operations,
    /// The tests of the MLX backend
    Mlx,
    /// The NEON kernels' tests
    Neon,
    /// A type check of the Apple Silicon build
    Apple,
}

/// Runs `steps`, or all if there are none. A failure does not stop the later steps.
pub fn check(steps: &[Step]) -> Result<()> {
    let mut summary = String::new();
    let mut failed = Vec::new();
    for step in if steps.is_empty() { Step::value_variants() } else { steps } {
        let name = format!("{step:?}").to_lowercase();
        eprintln!("\n== {name}");
        let start = Instant::now();
        let passed = step.run().inspect_err(|error| eprintln!("error: {error:#}")).is_ok();
        summary += &format!("{name:10} {:6} {:4} s\n", if passed { "ok" } else { "FAILED" }, start.elapsed().as_secs());
        if !passed {
            failed.push(name);
        }
    }
    eprint!("\n{summary}");
    ensure!(failed.is_empty(), "checks failed; repeat them with `cargo xtask ci {}`", failed.join(" "));
    Ok(())
}

impl Step {
    fn run(self) -> Result<()> {
        match self {
            Self::Fmt => run(cargo().args(["fmt", "--all", "--check"])),
            Self::Python => python::lint(),
            Self::Workflow => {
                let actionlint = conda("actionlint", &["actionlint=1.7.12"])?.join("bin/actionlint");
                run(Command::new(actionlint).current_dir(root()))
            }
            Self::Clippy => {
                run(cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-Dwarnings"]))
            }
            // With `--examples`, dependencies get the features that clippy has checked them with.
            Self::Doc => run(cargo()
                .args(["doc", "--locked", "--workspace", "--no-deps", "--lib", "--bins", "--examples", "--keep-going"])
                .env("RUSTDOCFLAGS", "-Dwarnings")),
            Self::Test => run(cargo().args(["test", "--locked", "--workspace", "--no-fail-fast"])),
            Self::Clients => clients::check(),
            Self::Fuzz => fuzz::check(),
            Self::Page => page::check(),
            Self::Package => package::check(),
            Self::Operations => operations::check(),
            Self::Mlx => mlx::check(),
            Self::Neon => cross::neon(),
            Self::Apple => cross::apple(),
        }
    }
}
