//! The checks that an option's type cannot express.

use std::ops::Deref;
use std::time::Duration;

use crate::{ApiKey, Error, Isa, Options, Speculation, hosts};

/// Validated [`Options`], which it dereferences to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(Options);

impl Settings {
    /// Validates options that were set in code.
    pub fn new(options: Options) -> Result<Self, Error> {
        Self::validate(options, |_| "set in code".into())
    }

    /// `origin` says where a key came from.
    pub(crate) fn validate(options: Options, origin: impl Fn(&str) -> String) -> Result<Self, Error> {
        let contradiction = || wrong_backend(&options, &origin).or_else(|| needs_speculation(&options, &origin));
        match bad_value(&options).or_else(|| bad_access(&options)).or_else(contradiction) {
            Some((key, problem)) => Err(Error::Key { key: key.into(), origin: origin(key), problem }),
            None => Ok(Self(options)),
        }
    }

    /// The name that replies give the model.
    pub fn model_name(&self) -> &str {
        self.served_model_name.as_deref().unwrap_or(&self.model)
    }

    /// How long a request may take.
    pub fn request_timeout(&self) -> Option<Duration> {
        self.timeout.map(Duration::from_secs_f64)
    }

    /// How long running requests may go on once the server is told to stop.
    pub fn drain_time(&self) -> Duration {
        Duration::from_secs_f64(self.shutdown_timeout)
    }

    /// How long a connection may take to send a request's headers.
    pub fn idle_time(&self) -> Option<Duration> {
        Some(Duration::from_secs_f64(self.idle_timeout)).filter(|time| !time.is_zero())
    }

    /// `cache_memory_mb` in bytes.
    pub fn cache_memory_bytes(&self) -> Option<usize> {
        self.cache_memory_mb.map(|megabytes| megabytes.get() * MIB)
    }

    /// `mlx_wired_limit_mb` in bytes.
    pub fn mlx_wired_limit_bytes(&self) -> Option<usize> {
        self.mlx_wired_limit_mb.map(|megabytes| megabytes.get() * MIB)
    }
}

impl Deref for Settings {
    type Target = Options;

    fn deref(&self) -> &Options {
        &self.0
    }
}

const MIB: usize = 1 << 20;
const MAX_THREADS: usize = 1024;
const MAX_DRAFT_TOKENS: usize = 32;
const MAX_TIMEOUT_SECONDS: f64 = 365.0 * 24.0 * 3600.0;

/// A key, and what is wrong with it.
type Problem = (&'static str, String);

fn bad_value(options: &Options) -> Option<Problem> {
    let names = [
        ("model", Some(&options.model)),
        ("draft_model", options.draft_model.as_ref()),
        ("host", Some(&options.host)),
        ("served_model_name", options.served_model_name.as_ref()),
    ];
    if let Some((key, _)) = names.iter().find(|(_, name)| name.is_some_and(|name| name.trim().is_empty())) {
        return Some((key, "must not be empty".into()));
    }
    let sizes = [
        ("threads", options.threads, MAX_THREADS),
        ("mtp_num_draft_tokens", options.mtp_num_draft_tokens, MAX_DRAFT_TOKENS),
        ("cache_memory_mb", options.cache_memory_mb, usize::MAX / MIB),
        ("mlx_wired_limit_mb", options.mlx_wired_limit_mb, usize::MAX / MIB),
    ];
    if let Some((key, _, most)) = sizes.iter().find(|(_, size, most)| size.is_some_and(|size| size.get() > *most)) {
        return Some((key, format!("must be at most {most}")));
    }
    if let Some(bits) = options.quantize.filter(|bits| ![4, 8].contains(bits)) {
        return Some(("quantize", format!("must be 4 or 8, not {bits}")));
    }
    if options.timeout.is_some_and(|seconds| !(seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS)) {
        return Some(("timeout", "must be above 0 seconds and at most a year; leave it out for no limit".into()));
    }
    let waits = [("shutdown_timeout", options.shutdown_timeout), ("idle_timeout", options.idle_timeout)];
    if let Some((key, _)) = waits.iter().find(|(_, seconds)| !(0.0..=MAX_TIMEOUT_SECONDS).contains(seconds)) {
        return Some((key, "must be from 0 seconds to a year".into()));
    }
    if let Some(entry) = options.allowed_media_domains.iter().find(|entry| !hosts::is_host(entry)) {
        let problem = format!("must list hosts such as `example.com` or `example.com:8080`, not {entry:?}");
        return Some(("allowed_media_domains", format!("{problem}; there are no wildcards, schemes or paths")));
    }
    (!options.continuous_batching).then(|| {
        ("continuous_batching", "cannot be turned off; set `max_num_seqs` to 1 to run one request at a time".into())
    })
}

fn bad_access(options: &Options) -> Option<Problem> {
    let key = options.api_key.as_ref().map(ApiKey::expose);
    if key.is_some_and(str::is_empty) {
        return Some(("api_key", "must not be empty; leave it out to serve without a key".into()));
    }
    if key.is_some_and(|key| !key.bytes().all(|byte| (b' '..=b'~').contains(&byte))) {
        return Some(("api_key", "must be one line of ASCII, since clients send it in a header".into()));
    }
    let entry = options.allowed_origins.iter().find(|entry| *entry != "*" && !hosts::is_origin(entry))?;
    let problem = format!("must list origins such as `https://example.com` or `http://localhost:3000`, not {entry:?}");
    Some(("allowed_origins", format!("{problem}; there are no paths, and `*` stands only alone, for every origin")))
}

/// With speculation off, its other settings would be ignored.
fn needs_speculation(options: &Options, origin: impl Fn(&str) -> String) -> Option<Problem> {
    let dependent = [
        ("enable_mtp", options.enable_mtp),
        ("mtp_num_draft_tokens", options.mtp_num_draft_tokens.is_some()),
        ("draft_model", options.draft_model.is_some()),
    ];
    let (key, _) = dependent.into_iter().find(|&(_, is_set)| is_set && options.speculation == Speculation::Off)?;
    Some((key, format!("needs speculation, but `speculation` ({}) is off; remove one of them", origin("speculation"))))
}

/// A setting of the backend that does not run would be ignored, so it is refused.
fn wrong_backend(options: &Options, origin: impl Fn(&str) -> String) -> Option<Problem> {
    let owned = [
        ("threads", "cpu", options.threads.is_some()),
        ("isa", "cpu", options.isa != Isa::Auto),
        ("mlx_wired_limit_mb", "mlx", options.mlx_wired_limit_mb.is_some()),
    ];
    let running = if options.backend.is_mlx() { "mlx" } else { "cpu" };
    let (key, owner, _) = owned.into_iter().find(|&(_, owner, is_set)| is_set && owner != running)?;
    let problem = format!(
        "applies only to the {owner} backend, but `backend` ({}) selects {running}; remove it or set `backend` to {owner}",
        origin("backend")
    );
    Some((key, problem))
}
