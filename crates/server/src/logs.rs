//! Log lines, on standard error.

use std::sync::mpsc;
use std::time::Duration;

use russet_config::{LogFormat, LogLevel, Settings};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How many lines wait for a reader. Later ones are lost, so that no request ever waits for it.
const WAITING_LINES: usize = 8192;
/// How long an exit waits for them.
const FLUSH_TIME: Duration = Duration::from_secs(1);

pub fn start(settings: &Settings) -> WorkerGuard {
    let level = match settings.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // Below warnings, the HTTP libraries log what clients send.
    let filter = Targets::new().with_default(level.min(Level::WARN)).with_target("russet", level);
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(WAITING_LINES).finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    guard
}

/// Writes the waiting lines, if they are read in time.
pub fn flush(guard: WorkerGuard) {
    // A guard that gives up says so on standard output, which may be the same full pipe.
    let (flushing, flushed) = mpsc::channel::<()>();
    std::thread::spawn(move || drop((guard, flushing)));
    flushed.recv_timeout(FLUSH_TIME).ok();
}
