//! An LLM inference server for Apple Silicon and CPUs.

#![forbid(unsafe_code)]

mod arguments;
mod logs;
mod signals;

use std::mem::ManuallyDrop;
use std::process::exit;

use anyhow::{Context, Result};
use arguments::Action;
use russet_config::Settings;
use russet_service::Service;
use signals::Signals;
use tokio::net::TcpListener;

/// Each connection takes one, and macOS starts a process with room for 256.
const OPEN_FILES: u64 = 65_536;

// One thread serves every connection, since the kernels want all the cores. Slow work goes to tokio's blocking pool.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (action, settings) = arguments::parse().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        exit(2)
    });
    logs::start(&settings);
    if let Err(error) = rlimit::increase_nofile_limit(OPEN_FILES) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let result = match action {
        Action::Serve => serve(settings).await,
        Action::Bench(options) => russet_bench::run(*options, &settings).await,
    };
    // Returning would wait for the blocking pool, where a download may be running.
    exit(result.inspect_err(|error| tracing::error!("{error:#}")).map_or(1, |()| 0))
}

async fn serve(settings: Settings) -> Result<()> {
    let mut signals = Signals::catch().context("cannot catch signals")?;
    // The port comes first, so that a busy one does not cost a download.
    let (host, port) = (settings.host.as_str(), settings.port);
    let listener = TcpListener::bind((host, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on {host} port {port} (see --host and --port)"))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && settings.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use this server; set RUSSET_API_KEY to ask for a key");
    }

    let loading = tokio::task::spawn_blocking({
        let settings = settings.clone();
        move || Service::start(&settings)
    });
    // Unloading would wait for a step, even for one that is stuck, so that is left to the process's end.
    let service = tokio::select! {
        loaded = loading => ManuallyDrop::new(loaded??),
        _ = signals.next() => return Ok(()),
    };
    tracing::info!(model = service.info().name, "listening on http://{address}");
    Ok(russet_server::serve(listener, Service::clone(&service), &settings, signals.first()).await?)
}
