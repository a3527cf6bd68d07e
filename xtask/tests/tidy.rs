//! Rules about the source tree that the compiler does not check.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// From the top down. A crate may depend only on crates of later layers.
const LAYERS: &[&[&str]] = &[
    &["tests"],
    &["server"],
    &["bench", "access"],
    &["http", "grpc"],
    &["service"],
    &["chat", "engine", "grammar"],
    &["scheduler", "sampling", "model"],
    &["kernels-cpu", "kernels-mlx"],
    &["kernels"],
    &["checkpoint", "config"],
];
const BACKENDS: &[&str] = &["russet-kernels-cpu", "russet-kernels-mlx", "mlx-rs", "mlx-sys"];
const STANDALONE: &[&str] = &["scheduler", "sampling", "config", "checkpoint"];
const MAX_LINES: usize = 500;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

struct Package {
    /// Without the `russet-`.
    name: String,
    /// Those of the library or binary, and of its build script.
    dependencies: Vec<String>,
    /// The root file of each target, by kind.
    targets: Vec<(String, PathBuf)>,
}

fn packages() -> Vec<Package> {
    let arguments = ["metadata", "--format-version=1", "--no-deps", "--offline"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone().into_iter();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let package = |package: Value| Package {
        name: text(&package["name"]).replace("russet-", ""),
        dependencies: list(&package["dependencies"])
            .filter(|it| it["kind"] != "dev")
            .map(|it| text(&it["name"]))
            .collect(),
        targets: list(&package["targets"]).map(|it| (text(&it["kind"][0]), text(&it["src_path"]).into())).collect(),
    };
    list(&metadata["packages"]).map(package).collect()
}

/// Every Rust and Python file, relative to the root, with its text.
fn sources() -> Vec<(PathBuf, String)> {
    let mut pending = ["crates", "tests", "xtask"].map(|folder| root().join(folder)).to_vec();
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "py") {
            files.push((path.strip_prefix(root()).unwrap().to_owned(), fs::read_to_string(&path).unwrap()));
        }
    }
    files
}

#[test]
fn dependencies_point_down() {
    let layer = |name: &str| {
        LAYERS.iter().position(|layer| layer.contains(&name)).unwrap_or_else(|| panic!("give `{name}` a layer"))
    };
    for Package { name, dependencies, .. } in packages() {
        for dependency in dependencies.iter().filter_map(|dependency| dependency.strip_prefix("russet-")) {
            assert_ne!(name, "xtask", "xtask drives the binary, and must build without `{dependency}`");
            assert!(layer(&name) < layer(dependency), "`{name}` may not depend on `{dependency}`");
        }
    }
}

#[test]
fn generic_crates_name_no_backend() {
    for Package { name, dependencies, .. } in packages() {
        if STANDALONE.contains(&name.as_str()) || ["model", "engine", "chat", "http", "grpc"].contains(&name.as_str()) {
            let backend = dependencies.iter().find(|dependency| BACKENDS.contains(&dependency.as_str()));
            assert_eq!(backend, None, "`{name}` must work with any backend");
        }
    }
}

#[test]
fn standalone_crates_have_an_example_and_no_runtime() {
    let packages = packages();
    for name in STANDALONE {
        let package = packages.iter().find(|package| package.name == *name).unwrap();
        assert!(!package.dependencies.iter().any(|dependency| dependency == "tokio"), "`{name}` depends on tokio");
        assert!(package.targets.iter().any(|(kind, _)| kind == "example"), "`{name}` has no example");
    }
}

#[test]
fn cargo_install_finds_one_binary() {
    let has_binary = |package: &Package| package.targets.iter().any(|(kind, _)| kind == "bin");
    let names: Vec<_> = packages().into_iter().filter(has_binary).map(|package| package.name).collect();
    assert_eq!(names, ["server"], "make any other program an example");
}

#[test]
fn every_crate_ships_the_readme_and_licences() {
    for folder in fs::read_dir(root().join("crates")).unwrap().map(|entry| entry.unwrap().path()) {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
        assert!(manifest.contains("readme.workspace = true"), "{} names no readme", folder.display());
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            let link = fs::read_link(folder.join(licence)).ok();
            assert_eq!(link, Some(Path::new("../..").join(licence)), "link {licence} from {}", folder.display());
        }
    }
}

#[test]
fn unsafe_code_stays_in_the_kernels_and_at_the_memory_map() {
    let may_be_unsafe = ["kernels-cpu", "kernels-mlx", "checkpoint"];
    for package in packages().iter().filter(|package| !may_be_unsafe.contains(&package.name.as_str())) {
        for (_, path) in package.targets.iter().filter(|(kind, _)| kind == "lib" || kind == "bin") {
            let forbids = fs::read_to_string(path).unwrap().contains("#![forbid(unsafe_code)]");
            assert!(forbids, "{} must forbid unsafe code", path.display());
        }
    }
    // The workspace denies the lint, so every use of `unsafe` lies under an attribute that names it.
    let mut waivers = Vec::new();
    for (path, text) in sources() {
        let exempt = ["crates/kernels-cpu", "crates/kernels-mlx", file!()].iter().any(|it| path.starts_with(it));
        if !exempt {
            let waives =
                |line: &&str| line.contains("unsafe_code") && !line.contains("forbid(") && !line.contains("deny(");
            waivers.extend(text.lines().filter(waives).map(|_| path.clone()));
        }
    }
    assert!(matches!(&waivers[..], [path] if path.starts_with("crates/checkpoint")), "unsafe code in {waivers:?}");
}

#[test]
fn no_file_is_overlong() {
    let lengths = sources().into_iter().map(|(path, text)| (path, text.lines().count()));
    let overlong: Vec<_> = lengths.filter(|&(_, lines)| lines >= MAX_LINES).collect();
    assert!(overlong.is_empty(), "split these files: {overlong:?}");
}
