//! Benchmarks of Russet in process, and a load generator for OpenAI-style servers.

#![forbid(unsafe_code)]

mod client;
mod edit;
mod feature;
mod grpc;
mod http;
mod in_process;
mod load;
mod picture;
mod workload;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use russet_config::{ApiKey, Settings};
use russet_service::{ImageSource, Service};
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;

use crate::grpc::GrpcClient;
use crate::http::HttpClient;
use crate::workload::{Name, Workload};

const IN_PROCESS: &str = "In process";
const AGAINST_A_SERVER: &str = "Against a server";

/// The arguments of `russet bench`, besides the settings of the engine.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Prompts to submit at once
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u16).range(1..))]
    #[arg(conflicts_with = "url", help_heading = IN_PROCESS)]
    num_prompts: u16,
    /// Tokens to generate for each prompt
    #[arg(id = "bench_max_tokens", long = "max-tokens", value_name = "TOKENS", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..), conflicts_with = "url", help_heading = IN_PROCESS)]
    max_tokens: u32,
    /// Start every prompt with this image, as a chat message
    #[arg(long, value_name = "FILE", conflicts_with = "url", help_heading = IN_PROCESS)]
    image: Option<PathBuf>,
    /// Load no model; print the memory and arithmetic rates that the CPU backend can reach, as JSON
    #[arg(long, conflicts_with_all = ["url", "num_prompts", "bench_max_tokens", "image", "seed"])]
    #[arg(help_heading = IN_PROCESS)]
    ceilings: bool,

    /// Load the OpenAI-style server at this address, such as http://127.0.0.1:8000, and print JSON lines
    #[arg(long, value_parser = origin, requires = "work", help_heading = AGAINST_A_SERVER)]
    url: Option<String>,
    /// The workloads to run, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', group = "work", help_heading = AGAINST_A_SERVER)]
    workload: Vec<Name>,
    /// Concurrent clients [default: the workload's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1000))]
    #[arg(help_heading = AGAINST_A_SERVER)]
    clients: Option<u16>,
    /// A JSON object whose fields are set in every request, such as '{"model": "NAME"}'
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = AGAINST_A_SERVER)]
    extra_body: Option<Map<String, Value>>,
    /// Use Russet's gRPC service instead of HTTP
    #[arg(long, conflicts_with = "extra_body", help_heading = AGAINST_A_SERVER)]
    grpc: bool,
    /// The server's API key [default: RUSSET_API_KEY]
    #[arg(long, value_name = "KEY", help_heading = AGAINST_A_SERVER)]
    api_key: Option<ApiKey>,

    #[command(flatten)]
    comparison: feature::Options,

    /// Chooses the prompts and samples; a server that has seen a seed has its prompts cached [default: random]
    #[arg(long, value_name = "N", help_heading = None)]
    seed: Option<u64>,
}

/// Runs the benchmark that `options` choose, and prints its results. `settings` apply when there is no `--url`.
pub async fn run(options: Options, settings: &Settings) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
    let settings = settings.clone();
    let with_key = |options: Options| Options { api_key: options.api_key.or(settings.api_key.clone()), ..options };
    if let Some(feature) = options.comparison.feature {
        let options = with_key(options);
        return spawn_blocking(move || feature::run(feature, &options, &settings, seed)).await?;
    }
    if let Some(origin) = options.url.clone() {
        let options = with_key(options);
        return spawn_blocking(move || load_server(&origin, &options, seed)).await?;
    }
    // clap's `requires` would let these pass beside MODEL, because that conflicts with `--url`.
    let Options { workload, clients, extra_body, grpc, api_key, .. } = &options;
    ensure!(
        workload.is_empty() && clients.is_none() && extra_body.is_none() && !grpc && api_key.is_none(),
        "--workload, --clients, --extra-body, --grpc and --api-key load a running server; give its address with --url"
    );
    if options.ceilings {
        return spawn_blocking(move || print_ceilings(&settings)).await?;
    }
    ensure!(
        options.image.is_some() || settings.mllm_prefill_step_size.is_none(),
        "--mllm-prefill-step-size affects only prompts with images; give one with --image"
    );
    let read = |path: PathBuf| fs::read(&path).with_context(|| format!("cannot read --image {}", path.display()));
    let image = options.image.map(read).transpose()?.map(|file| ImageSource::File(file.into()));
    let service = spawn_blocking(move || Service::start(&settings)).await??;
    print(format_args!("Model: {}\nBackend: {}\n", service.info().source, service.info().backend))?;
    print(in_process::run(&service, options.num_prompts.into(), options.max_tokens, image, seed).await?)
}

fn load_server(origin: &str, options: &Options, seed: u64) -> Result<()> {
    let api_key = options.api_key.as_ref().map(ApiKey::expose);
    for &name in &options.workload {
        let mut work = Workload::named(name);
        work.clients = options.clients.map_or(work.clients, usize::from);
        let report = if options.grpc {
            load::run(&work, seed, || GrpcClient::new(origin, api_key))?
        } else {
            let client = HttpClient::new(origin, api_key, options.extra_body.clone().unwrap_or_default())?;
            load::run(&work, seed, || Ok(client.clone()))?
        };
        print(serde_json::to_string(&report)?)?;
    }
    Ok(())
}

fn print_ceilings(settings: &Settings) -> Result<()> {
    ensure!(!settings.backend.is_mlx(), "--ceilings measures the CPU backend's limits; add --backend cpu");
    let ceilings = russet_kernels_cpu::probe(russet_service::cpu_options(settings))?;
    print(json!({
        "memory_gb_per_s": ceilings.memory_gb_per_s,
        "int8_gop_per_s": ceilings.int8_gop_per_s,
        "bf16_gop_per_s": ceilings.bf16_gop_per_s,
        "f32_gop_per_s": ceilings.f32_gop_per_s,
    }))
}

/// Unlike `println!`, does not panic when the reader has left.
fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// A server's address without the `/v1` that OpenAI's clients include.
fn origin(url: &str) -> Result<String> {
    ensure!(url.starts_with("http://") || url.starts_with("https://"), "it must start with http:// or https://");
    let url = url.trim_end_matches('/');
    Ok(url.strip_suffix("/v1").unwrap_or(url).to_owned())
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// The median of at least one value.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[tokio::test]
    async fn options_for_a_server_are_refused_without_one() {
        for flag in ["--workload=single", "--clients=2", "--extra-body={}", "--grpc"] {
            let matches = Options::augment_args(Command::new("bench")).get_matches_from(["bench", "--ceilings", flag]);
            let error = run(Options::from_arg_matches(&matches).unwrap(), &Settings::default()).await.unwrap_err();
            assert!(error.to_string().contains("--url"), "{flag}: {error}");
        }
    }

    #[test]
    fn an_address_may_be_written_as_for_an_openai_client() {
        for url in ["http://127.0.0.1:1", "http://127.0.0.1:1/", "http://127.0.0.1:1/v1", "http://127.0.0.1:1/v1/"] {
            assert_eq!(origin(url).unwrap(), "http://127.0.0.1:1");
        }
        assert!(origin("127.0.0.1:1").is_err());
    }
}
