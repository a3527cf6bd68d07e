//! The two builds of `russet` that the tasks run.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{cargo, run, target};

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
}

impl Profile {
    /// Builds `russet`, and returns its path.
    pub fn russet(self) -> Result<PathBuf> {
        run(&mut self.build())?;
        Ok(self.path())
    }

    /// The command that builds `russet`.
    pub fn build(self) -> Command {
        let mut command = cargo();
        command.args(["build", "--locked"]).args(match self {
            // With `--tests`, dependencies get the features they have in the test step, so nothing is built twice.
            Self::Dev => ["--workspace", "--bins", "--tests"],
            Self::Release => ["--release", "--bin", "russet"],
        });
        command
    }

    /// Where [`Self::build`] leaves it.
    pub fn path(self) -> PathBuf {
        target().join(match self {
            Self::Dev => "debug/russet",
            Self::Release => "release/russet",
        })
    }
}
