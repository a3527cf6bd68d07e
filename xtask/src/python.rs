//! The repository's Python: its linters, and its test suites.

use std::process::Command;

use anyhow::Result;

use crate::install::venv;
use crate::shell::{output, root, run};

/// Runs ruff and mypy on every Python file.
pub fn lint() -> Result<()> {
    let bin = venv("lint", &["ruff==0.17.8", "mypy==2.5.0"])?.join("bin");
    let list = ["ls-files", "--cached", "--others", "--exclude-standard", "*.py"];
    let files = output(Command::new("git").args(list).current_dir(root()))?;
    let check = |tool, arguments: &[&str]| {
        run(Command::new(bin.join(tool)).args(arguments).args(files.lines()).current_dir(root()))
    };
    check("ruff", &["check"])?;
    check("ruff", &["format", "--check"])?;
    check("mypy", &[])
}

/// The folder `tests/NAME`, and the pinned packages that it imports.
pub struct Suite(pub &'static str, pub &'static [&'static str]);

impl Suite {
    /// Python in that folder, with those packages.
    pub fn python(&self) -> Result<Command> {
        let Self(name, packages) = self;
        let mut command = Command::new(venv(name, packages)?.join("bin/python"));
        command.current_dir(root().join("tests").join(name));
        Ok(command)
    }

    /// The command that runs its tests.
    pub fn tests(&self) -> Result<Command> {
        let mut command = self.python()?;
        command.args(["-m", "unittest", "--verbose"]);
        Ok(command)
    }
}
