//! An archive of `russet` for this platform, with what it needs to run and the licences of what it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::profile::Profile;
use crate::shell::{emptied, entries, output, root, run, target};

const DOCUMENTS: [&str; 5] = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"];
const NOTICE_NAMES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];

/// A line of cargo's report on a build: about a crate that it compiled, or a build script that it ran.
#[derive(Deserialize)]
struct Message {
    package_id: Option<String>,
    manifest_path: Option<PathBuf>,
    out_dir: Option<PathBuf>,
}

/// Builds `russet`, and returns the archive that it leaves in `folder`. That unpacks to a folder of the same name.
pub fn pack(profile: Profile, folder: &Path) -> Result<PathBuf> {
    let metal = target().join("metal");
    let report =
        output(profile.build().arg("--message-format=json-render-diagnostics").env("MLX_RS_METAL_PATH", &metal))?;

    let name = format!("russet-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let contents = emptied(folder.join(&name))?;
    run(Command::new("cp").current_dir(root()).arg("-R").args(DOCUMENTS).arg(profile.path()).arg(&contents))?;
    fs::write(contents.join("THIRD-PARTY-NOTICES.txt"), notices(&report)?)?;
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        // MLX looks for its kernels beside the executable before it looks where they were built.
        fs::copy(metal.join("mlx.metallib"), contents.join("mlx.metallib")).context("MLX built no mlx.metallib")?;
    }
    let archive = folder.join(format!("{name}.tar.gz"));
    run(Command::new("tar").current_dir(folder).arg("-czf").arg(&archive).arg(name))?;
    Ok(archive)
}

/// Each licence text once, after the crates that it came with.
fn notices(report: &str) -> Result<String> {
    let mut holders = BTreeMap::<String, BTreeSet<String>>::new();
    for line in report.lines() {
        let Message { package_id, manifest_path, out_dir } = serde_json::from_str(line)?;
        let Some((_, name)) =
            package_id.as_ref().filter(|id| !id.starts_with("path+")).and_then(|id| id.split_once('#'))
        else {
            continue;
        };
        // A build script may download more source, as that of `mlx-sys` does.
        let folder = manifest_path.as_deref().and_then(Path::parent).or(out_dir.as_deref());
        let mut texts = folder.map(licences).transpose()?.unwrap_or_default();
        if let Some(manifest) = manifest_path.filter(|_| texts.is_empty()) {
            let is_term = |line: &&str| line.starts_with("license = ") || line.starts_with("repository = ");
            texts.push(fs::read_to_string(manifest)?.lines().filter(is_term).collect::<Vec<_>>().join("\n"));
        }
        for text in texts {
            holders.entry(text.trim().to_owned()).or_default().insert(name.to_owned());
        }
    }
    let sections = holders
        .into_iter()
        .map(|(text, names)| format!("{}\n{}\n\n{text}\n\n", "=".repeat(80), Vec::from_iter(names).join("\n")));
    Ok(sections.collect())
}

/// The text of every licence file in or below `folder`.
fn licences(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for path in entries(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        if path.is_dir() {
            texts.extend(licences(&path)?);
        } else if NOTICE_NAMES.iter().any(|start| name.starts_with(start)) {
            texts.push(String::from_utf8_lossy(&fs::read(path)?).into_owned());
        }
    }
    Ok(texts)
}
