//! MLX's CPU build for x86-64 Linux.
//!
//! The build script of `mlx-sys` works only on a Mac. Cargo skips it when told what it would have produced, so this
//! makes those things: the C API, compiled against Apple's wheel of MLX, and its Rust bindings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::install::venv;
use crate::shell::{cargo, entries, once, output, root, run};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const BINDGEN: &str = "bindgen-cli@0.72.1";
const LIBCLANG: &str = "libclang==18.1.1";

/// The source of MLX's C API, inside the `mlx-sys` crate.
pub struct Source {
    folder: PathBuf,
    /// The version of MLX that it was written for.
    pub mlx_version: String,
}

impl Source {
    /// Finds the version in the lock file, downloading it if need be.
    pub fn locate() -> Result<Self> {
        let host = cfg!(all(target_os = "linux", target_arch = "x86_64"));
        ensure!(host, "this task needs x86-64 Linux; on Apple Silicon, plain cargo builds MLX");
        let query =
            ["metadata", "--format-version=1", "--features=russet-kernels-mlx/mlx", "--filter-platform", TARGET];
        let metadata: Value = serde_json::from_str(&output(cargo().args(query))?)?;
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let package = packages.find(|package| package["name"] == "mlx-sys");
        let manifest = package.and_then(|package| package["manifest_path"].as_str()).context("mlx-sys is missing")?;
        let folder = Path::new(manifest).with_file_name("src/mlx-c");
        let recipe = fs::read_to_string(folder.join("CMakeLists.txt"))?;
        let tag = recipe.split_once("GIT_TAG v").and_then(|(_, rest)| rest.split_once(')'));
        Ok(Self { mlx_version: tag.context("mlx-sys names no version of MLX")?.0.to_owned(), folder })
    }

    /// The folder that holds `bindings.rs`.
    pub fn bindings(&self) -> Result<PathBuf> {
        once("mlx/bindings", &format!("{} {}", self.folder.display(), include_str!("bindings.h")), |folder| {
            let bindgen = once("mlx/bindgen", BINDGEN, |folder| {
                let install =
                    ["install", BINDGEN, "--locked", "--debug", "--no-default-features", "--features=runtime"];
                run(cargo().args(install).args(["--quiet", "--root"]).arg(folder))
            })?;
            // This libclang comes without the compiler's own headers, such as stddef.h.
            let builtin = output(Command::new("cc").arg("-print-file-name=include"))?;
            run(Command::new(bindgen.join("bin/bindgen"))
                .env("LIBCLANG_PATH", self.packages()?.join("clang/native"))
                .arg(asset("bindings.h"))
                .args(["--rust-edition=2021", "--output"])
                .arg(folder.join("bindings.rs"))
                .args(["--", "-isystem", &builtin, "-I"])
                .arg(&self.folder))
        })
    }

    /// Cargo's `subcommand`, able to build and run the `mlx` feature. What it runs has the [`meter`].
    pub fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mlx = self.packages()?.join("mlx");
        let native = |folder: PathBuf| format!("native={}", folder.display());
        let search = json!([native(self.library(&mlx)?), native(mlx.join("lib"))]);
        let runner = json!(["env", format!("LD_AUDIT={}", meter()?.display())]);
        let config = format!(
            "[target.{TARGET}]\nrunner = {runner}\n\
             [target.{TARGET}.mlx]\nrustc-link-search = {search}\n\
             rustc-link-lib = ['static=mlxc', 'dylib=mlx', 'dylib=stdc++']\nrustc-env = {{ OUT_DIR = {} }}\n",
            json!(self.bindings()?)
        );
        let folder = once("mlx/config", &config, |folder| Ok(fs::write(folder.join("config.toml"), &config)?))?;
        let mut command = cargo();
        // Options before the subcommand would not reach an external one, such as clippy.
        command.args([subcommand, "--config"]).arg(folder.join("config.toml")).env("LD_LIBRARY_PATH", mlx.join("lib"));
        Ok(command)
    }

    /// Where the Python packages that hold MLX and libclang are installed.
    fn packages(&self) -> Result<PathBuf> {
        let python = venv("mlx", &[&format!("mlx-cpu=={}", self.mlx_version), LIBCLANG])?.join("bin/python");
        Ok(output(Command::new(python).args(["-c", "import site; print(site.getsitepackages()[0])"]))?.into())
    }

    /// The folder that holds `libmlxc.a`. One translation unit compiles several times faster than one for each file.
    fn library(&self, mlx: &Path) -> Result<PathBuf> {
        let prelude = include_str!("prelude.hpp");
        once("mlx/c", &format!("{} {prelude}", self.folder.display()), |folder| {
            let files = entries(&self.folder.join("mlx/c"))?;
            let sources = files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "cpp"));
            let includes: String = sources.map(|path| format!("#include \"{}\"\n", path.display())).collect();
            fs::write(folder.join("mlxc.cpp"), prelude.to_owned() + &includes)?;
            run(Command::new("c++")
                .current_dir(folder)
                .args(["-std=c++20", "-O1", "-fPIC", "-c", "mlxc.cpp", "-I"])
                .arg(&self.folder)
                .arg("-I")
                .arg(mlx.join("include")))?;
            run(Command::new("ar").current_dir(folder).args(["rcs", "libmlxc.a", "mlxc.o"]))
        })
    }
}

/// The library that counts a program's calls into MLX.
pub fn meter() -> Result<PathBuf> {
    let folder = once("mlx/meter", include_str!("meter.c"), |folder| {
        run(Command::new("cc")
            .args(["-O2", "-shared", "-fPIC", "-o"])
            .arg(folder.join("meter.so"))
            .arg(asset("meter.c")))
    })?;
    Ok(folder.join("meter.so"))
}

/// A file beside this one.
pub fn asset(name: &str) -> PathBuf {
    root().join("xtask/src/mlx").join(name)
}
