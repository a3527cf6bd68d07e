//! The tests in `tests/fuzz`: schemathesis against `/openapi.json`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::profile::Profile;
use crate::python::Suite;
use crate::server::Server;
use crate::shell::{emptied, entries, fixture, run, target};

const SUITE: Suite = Suite("fuzz", &["schemathesis==4.32.5", "openapi-spec-validator==0.9.0"]);
const KEY: &str = "fuzz";

pub fn check() -> Result<()> {
    let mut command = Command::new(Profile::Dev.russet()?);
    // No setting comes from outside, so no host is allowed for images and no generated URL is fetched.
    command.env_clear().arg("serve").arg(checkpoint()?);
    command.args(["--backend=cpu", "--threads=1", "--cache-memory-mb=128", "--max-tokens=8", "--api-key", KEY]);
    let server = Server::start("fuzz", command)?;
    run(SUITE
        .tests()?
        .env("HYPOTHESIS_STORAGE_DIRECTORY", target().join("hypothesis"))
        .envs([("SERVER_URL", &*server.url()), ("SERVER_KEY", KEY)]))
}

/// A tiny model that takes images and tools, with a context so short that no request runs for long.
fn checkpoint() -> Result<PathBuf> {
    let folder = emptied(target().join("fuzz-model"))?;
    for file in entries(&fixture("idefics3"))? {
        fs::copy(&file, folder.join(file.file_name().unwrap_or_default()))?;
    }
    fs::copy(fixture("chat/templates/tools.jinja"), folder.join("chat_template.jinja"))?;
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    config["text_config"]["max_position_embeddings"] = 512.into();
    fs::write(folder.join("config.json"), config.to_string())?;
    Ok(folder)
}
