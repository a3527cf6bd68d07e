//! Checks that what users receive works without the checkout: the archive, and the packaged crates.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::dist;
use crate::profile::Profile;
use crate::server::Server;
use crate::shell::{cargo, emptied, entries, fixture, output, root, run, target};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The examples that the outside project copies: the crate, the example, and some of what it prints.
const EXAMPLES: [(&str, &str, &str); 3] =
    [("scheduler", "schedule", "#0 0..32"), ("sampling", "sample", "<end>"), ("service", "chat", "tokens in")];

pub fn check() -> Result<()> {
    archive(&emptied(target().join("outside/archive"))?)?;
    crates(&emptied(target().join("outside/crates"))?)
}

fn archive(folder: &Path) -> Result<()> {
    let archive = dist::pack(Profile::Dev, folder)?;
    let unpacked = emptied(folder.join("unpacked"))?;
    run(Command::new("tar").current_dir(&unpacked).arg("--strip-components=1").arg("-xzf").arg(archive))?;
    let notices = fs::read_to_string(unpacked.join("THIRD-PARTY-NOTICES.txt"))?;
    ensure!(notices.contains("tokio@") && notices.contains("Tokio Contributors"), "the notices lack tokio's");
    let mut command = Command::new(unpacked.join("russet"));
    command.current_dir(&unpacked).env_clear().arg("serve").arg(fixture("tiny"));
    Server::start("archive", command).map(drop)
}

/// Builds every packaged library in one project, and runs the [`EXAMPLES`] as that project's own.
///
/// Cargo's own verification builds each crate apart, and their dependencies anew. Here the crates are members of the
/// project's workspace, which has our lock file and profile, so that it shares the dependencies that the tests built.
fn crates(folder: &Path) -> Result<()> {
    let packages = emptied(target().join("package"))?;
    run(cargo().args(["package", "--workspace", "--locked", "--allow-dirty", "--no-verify", "--quiet"]))?;

    let ours = fs::read_to_string(root().join("Cargo.toml"))?;
    let profile = &ours[ours.find("[profile.dev]").context("the workspace has no dev profile")?..];
    let mut manifest = format!("{}{profile}", include_str!("outside.toml").replace("VERSION", VERSION));
    let mut build = cargo();
    build.current_dir(folder).args(["build", "--workspace", "--target-dir"]).arg(target());
    for file in entries(&packages)? {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = name.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
        // The files' own times are constant, and cargo would take changed ones for built.
        run(Command::new("tar").current_dir(folder).arg("-xmzf").arg(&file))?;
        manifest += &format!("\n[patch.crates-io.{name}]\npath = '{name}-{VERSION}'\n");
        build.arg(format!("--config=profile.dev.package.{name}.opt-level=0"));
    }
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

    let examples = emptied(folder.join("examples"))?;
    for (name, example, _) in EXAMPLES {
        let source = folder.join(format!("russet-{name}-{VERSION}/examples/{example}.rs"));
        fs::copy(source, examples.join(format!("outside-{name}.rs")))?;
        build.arg(format!("--example=outside-{name}"));
    }
    run(&mut build)?;
    for (name, _, expected) in EXAMPLES {
        let mut example = Command::new(target().join(format!("debug/examples/outside-{name}")));
        // Only `chat` reads its arguments.
        let printed = output(example.current_dir(folder).arg("lamp").arg(fixture("tiny")))?;
        ensure!(printed.contains(expected), "the example of russet-{name} did not print {expected:?}:\n{printed}");
    }
    Ok(())
}
