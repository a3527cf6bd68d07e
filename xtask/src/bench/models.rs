//! The benchmark's models, as each server stores them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::limit::Precision;
use super::peer;
use super::shape::{SMOLLM2_135M, SMOLLM2_360M};
use crate::install::venv;
use crate::shell::{once, root, run};

pub const MLX_LM: &str = "mlx-lm==0.32.2";
const PUBLISHER: &str = "HuggingFaceTB";
const SMOLVLM: &str = "SmolVLM-256M-Instruct";
const TRANSFORMERS: &str = "transformers==5.27.1";

/// A Python that has mlx-lm.
pub fn mlx_python() -> Result<PathBuf> {
    let mlx = if cfg!(target_os = "macos") { "mlx==0.32.2" } else { "mlx[cpu]==0.32.2" };
    Ok(venv("mlx-lm", &[mlx, MLX_LM, TRANSFORMERS])?.join("bin/python"))
}

/// The checkpoint's folder: as published in bf16, or as mlx-lm quantizes it.
pub fn checkpoint(precision: Precision) -> Result<PathBuf> {
    let published = download("published", SMOLLM2_360M.name)?;
    let bits = match precision {
        Precision::Four => "4",
        Precision::Eight => "8",
        Precision::Bf16 => return Ok(published),
    };
    let recipe = format!("{} {MLX_LM}", SMOLLM2_360M.name);
    Ok(once(&format!("bench/models/mlx-{bits}"), &recipe, |folder| quantize(&published, bits, folder))?.join("model"))
}

/// SmolLM2-135M at 4 bits, with a template that shows tools and reasoning, and room after a prompt of 8,000 tokens.
pub fn small_checkpoint() -> Result<PathBuf> {
    let template = fs::read_to_string(root().join("tests/fixtures/chat/templates/tools.jinja"))?;
    let folder = once("bench/models/small", &format!("{} {MLX_LM} {template}", SMOLLM2_135M.name), |folder| {
        quantize(&download("published-small", SMOLLM2_135M.name)?, "4", folder)?;
        fs::write(folder.join("model/chat_template.jinja"), &template)?;
        set_field(&folder.join("model/config.json"), "max_position_embeddings", 16_384.into())
    })?;
    Ok(folder.join("model"))
}

/// SmolVLM, set to see each picture as one tile, so that many pictures take seconds and not minutes.
pub fn untiled_vision_checkpoint() -> Result<PathBuf> {
    once("bench/models/untiled-vision", SMOLVLM, |folder| {
        fetch(SMOLVLM, folder)?;
        set_field(&folder.join("preprocessor_config.json"), "do_image_splitting", false.into())
    })
}

fn quantize(published: &Path, bits: &str, folder: &Path) -> Result<()> {
    run(Command::new(mlx_python()?)
        .args(["-m", "mlx_lm", "convert", "--quantize", "--q-group-size", "64", "--q-bits", bits, "--hf-path"])
        .arg(published)
        .arg("--mlx-path")
        .arg(folder.join("model")))
}

fn set_field(file: &Path, key: &str, value: Value) -> Result<()> {
    let mut object: Value = serde_json::from_slice(&fs::read(file)?)?;
    object[key] = value;
    Ok(fs::write(file, object.to_string())?)
}

/// SmolVLM's folder, as published in bf16.
pub fn vision_checkpoint() -> Result<PathBuf> {
    download("published-vision", SMOLVLM)
}

fn download(folder: &str, name: &str) -> Result<PathBuf> {
    once(&format!("bench/models/{folder}"), &format!("{PUBLISHER}/{name}"), |folder| fetch(name, folder))
}

fn fetch(name: &str, folder: &Path) -> Result<()> {
    let script = "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], \
                  allow_patterns=['*config.json', 'chat_template.*', 'tokenizer.json', 'model.safetensors'])";
    run(Command::new(mlx_python()?).args(["-c", script, &format!("{PUBLISHER}/{name}")]).arg(folder))
}

/// The GGUF file, with every matrix in one type, so that it has as many bits a weight as the checkpoint.
pub fn gguf(precision: Precision) -> Result<PathBuf> {
    let kind = match precision {
        Precision::Four => "Q4_0",
        Precision::Eight => "Q8_0",
        Precision::Bf16 => "bf16",
    };
    let recipe = format!("{} {}", SMOLLM2_360M.name, peer::PACKAGE_VERSION);
    let folder = once(&format!("bench/models/gguf-{kind}"), &recipe, |folder| {
        let file = folder.join("model.gguf");
        if precision != Precision::Bf16 {
            let quantize = peer::programs()?.join("llama-quantize");
            return run(Command::new(quantize).arg("--pure").args([gguf(Precision::Bf16)?, file]).arg(kind));
        }
        convert(&checkpoint(Precision::Bf16)?, &[], &file)
    })?;
    Ok(folder.join("model.gguf"))
}

/// SmolVLM's text model and its image encoder, as GGUF files in bf16.
pub fn vision_gguf() -> Result<[PathBuf; 2]> {
    let files = |folder: &Path| ["model.gguf", "mmproj.gguf"].map(|name| folder.join(name));
    let folder = once("bench/models/gguf-vision", &format!("{SMOLVLM} {}", peer::PACKAGE_VERSION), |folder| {
        let [model, encoder] = files(folder);
        convert(&vision_checkpoint()?, &[], &model)?;
        convert(&vision_checkpoint()?, &["--mmproj"], &encoder)
    })?;
    Ok(files(&folder))
}

fn convert(checkpoint: &Path, flags: &[&str], file: &Path) -> Result<()> {
    let python = venv("gguf", &["torch==2.16.0", "sentencepiece==0.2.3", TRANSFORMERS])?.join("bin/python");
    let script = peer::source()?.join("convert_hf_to_gguf.py");
    run(Command::new(python).arg(script).arg(checkpoint).args(flags).args(["--outtype", "bf16", "--outfile"]).arg(file))
}
