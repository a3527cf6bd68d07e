//! The scripts in `tests/page`, which drive the page at `/` in headless Chromium.

use std::process::Command;

use anyhow::Result;

use crate::install::apt;
use crate::profile::Profile;
use crate::python::Suite;
use crate::shell::run;

const SUITE: Suite = Suite("page", &["playwright==1.66.1", "pillow==13.0.0"]);

pub fn check() -> Result<()> {
    drive(&mut SUITE.tests()?, Profile::Dev)
}

/// Retakes `docs/page.png`.
pub fn screenshot() -> Result<()> {
    drive(SUITE.python()?.arg("screenshot.py"), Profile::Release)
}

fn drive(script: &mut Command, profile: Profile) -> Result<()> {
    apt("chromium", &["chromium", "fonts-inter"])?;
    run(script.env("SERVER_BINARY", profile.russet()?))
}
