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
use tokio::sync::Notify;

/// Each connection takes one, and macOS starts a process with room for 256.
const OPEN_FILES: u64 = 65_536;

fn main() {
    let (action, settings) = arguments::parse().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        exit(2)
    });
    let log = logs::start(&settings);
    let result = run(action, settings).inspect_err(|error| tracing::error!("{error:#}"));
    logs::flush(log);
    exit(result.unwrap_or(1))
}

/// Returns the exit code.
fn run(action: Action, settings: Settings) -> Result<i32> {
    if let Err(error) = rlimit::increase_nofile_limit(OPEN_FILES) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    // One thread serves every connection, since the kernels want all the cores. Slow work goes to the blocking pool.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = match action {
        Action::Serve => runtime.block_on(serve(settings)),
        Action::Bench(options) => runtime.block_on(russet_bench::run(*options, &settings)).map(|()| 0),
    };
    // This drops the requests that are left, which writes their lines, and waits for no download.
    runtime.shutdown_background();
    result
}

async fn serve(settings: Settings) -> Result<i32> {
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
        _ = signals.next() => return Ok(0),
    };
    tracing::info!(model = service.info().name, "listening on http://{address}");
    let stop = Notify::new();
    let second_signal = async {
        signals.next().await;
        stop.notify_one();
        signals.next().await
    };
    tokio::select! {
        served = russet_server::serve(listener, Service::clone(&service), &settings, stop.notified()) => Ok(served.map(|()| 0)?),
        // The code that a shell would report.
        signal = second_signal => Ok(128 + signal.as_raw_value()),
    }
}
