//! Times a feature beside the plain request: the same prompt as token ids, streamed from `/v1/completions`.
//!
//! Prompts are in the server's cache and replies are short, so what the two differ by is the feature's own cost.

mod call;
mod catalog;
mod comparison;
mod input;
mod schemas;
mod wire;

use anyhow::{Context, Result};
use clap::value_parser;
use fastrand::Rng;
use russet_config::{ApiKey, Settings};
use russet_service::Service;
use tokio::runtime::Handle;

use self::call::Route;
use self::catalog::Feature;
use self::comparison::Comparison;
use self::wire::Api;
use crate::grpc::GrpcClient;
use crate::http::HttpClient;

const HEADING: &str = "The cost of a feature";
const CLIENTS: [u16; 2] = [1, 64];

/// What to compare with the plain request.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Time this beside a plain request with the same tokens, for 1 and for 64 clients, and print JSON lines
    #[arg(long, value_name = "NAME", group = "work", help_heading = HEADING)]
    #[arg(conflicts_with_all = ["num_prompts", "bench_max_tokens", "image", "ceilings", "extra_body"])]
    pub feature: Option<Feature>,
    /// The API through which the feature is asked for [default: openai]
    #[arg(long, requires_all = ["feature", "url"], conflicts_with = "grpc", help_heading = HEADING)]
    api: Option<Api>,
    /// Use a prompt of 8,000 tokens
    #[arg(long, requires = "feature", help_heading = HEADING)]
    long: bool,
    /// How often to measure
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    #[arg(requires = "feature", help_heading = HEADING)]
    rounds: u8,
    /// The Russet server that answers the plain request; without --url, the feature runs in process [default: --url]
    #[arg(long, value_name = "URL", value_parser = crate::origin, requires = "feature", help_heading = HEADING)]
    beside: Option<String>,
}

/// Prints a report for each number of clients. It blocks, on a thread that belongs to a runtime.
pub fn run(feature: Feature, options: &crate::Options, settings: &Settings, seed: u64) -> Result<()> {
    let Options { api, long, rounds, beside, .. } = &options.comparison;
    let api_key = options.api_key.as_ref().map(ApiKey::expose);
    let plain = beside.as_ref().or(options.url.as_ref()).context("--feature needs a server; give --url or --beside")?;
    let plain = HttpClient::new(plain, api_key, Default::default())?;
    let route = match &options.url {
        Some(origin) if options.grpc => Route::Grpc(Box::new(move || GrpcClient::new(origin, api_key))),
        Some(origin) => Route::Http(HttpClient::new(origin, api_key, Default::default())?, api.unwrap_or(Api::Openai)),
        None => {
            anyhow::ensure!(!options.grpc && api.is_none(), "--grpc and --api speak to a server; give its --url");
            Route::Library(Service::start(settings)?, Handle::current())
        }
    };
    let (comparison, mut random) = (Comparison::new(feature, *long, &route, &plain)?, Rng::with_seed(seed));
    for clients in options.clients.map_or(CLIENTS.into(), |clients| vec![clients]) {
        crate::print(serde_json::to_string(&comparison.run(clients.into(), (*rounds).into(), &mut random)?)?)?;
    }
    Ok(())
}
