//! The one declaration of each setting: its key, flag, type, default and help.

use std::num::NonZeroUsize;

use clap::{Arg, CommandFactory, Parser};
use serde::Deserialize;

use crate::{ApiKey, Backend, Isa, LogFormat, LogLevel, ReasoningParser, Speculation, ToolCallParser};

const MODEL: &str = "Model";
const ENGINE: &str = "Engine";
const SPECULATION: &str = "Speculation";
const SERVING: &str = "Serving";
const ACCESS: &str = "Access";
const LOGS: &str = "Logs";

/// Every setting, not yet validated. The field `max_num_seqs` is the TOML key `max_num_seqs`, the variable
/// `RUSSET_MAX_NUM_SEQS` and the flag `--max-num-seqs`.
#[derive(Clone, Debug, PartialEq, Parser, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// A Hugging Face model id, or a folder
    #[arg(default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub model: String,
    /// Quantize the weights to 4 or 8 bits while loading [default: run them as stored]
    #[arg(long, value_name = "BITS", help_heading = MODEL)]
    pub quantize: Option<u8>,
    /// Use only models that are already downloaded
    #[arg(long, help_heading = MODEL)]
    pub offline: bool,

    /// What runs the model
    #[arg(long, default_value = "auto", help_heading = ENGINE)]
    pub backend: Backend,
    /// Compute threads of the CPU backend [default: one for each physical core]
    #[arg(long, value_name = "N", help_heading = ENGINE)]
    pub threads: Option<NonZeroUsize>,
    /// Instruction set of the CPU backend
    #[arg(long, default_value = "auto", help_heading = ENGINE)]
    pub isa: Isa,
    /// Memory that the MLX backend may keep wired, in MiB [default: leave the limit unset]
    #[arg(long, value_name = "MB", help_heading = ENGINE)]
    pub mlx_wired_limit_mb: Option<NonZeroUsize>,
    /// Budget for the keys and values of all sequences and the prefix cache, in MiB [default: from the memory available]
    #[arg(long, value_name = "MB", help_heading = ENGINE)]
    pub cache_memory_mb: Option<NonZeroUsize>,
    /// Prompt tokens computed in one step; never limits a prompt's length [default: the backend's choice]
    #[arg(long, value_name = "TOKENS", help_heading = ENGINE)]
    pub prefill_step_size: Option<NonZeroUsize>,
    /// The same for prompts with images; only for a model that takes them [default: as for text]
    #[arg(long, value_name = "TOKENS", help_heading = ENGINE)]
    pub mllm_prefill_step_size: Option<NonZeroUsize>,
    /// Sequences that run at once
    #[arg(long, value_name = "N", default_value = "64", help_heading = ENGINE)]
    pub max_num_seqs: NonZeroUsize,
    /// Sequences that may wait for their turn; further requests are refused
    #[arg(long, value_name = "N", default_value = "4096", help_heading = ENGINE)]
    pub max_queued_seqs: NonZeroUsize,
    /// Do not reuse the computed prefixes of earlier prompts
    #[arg(long, help_heading = ENGINE)]
    pub disable_prefix_cache: bool,

    /// Whether to check guessed tokens along with each next one; it changes only the speed
    #[arg(long, value_name = "MODE", default_value = "auto", help_heading = SPECULATION)]
    pub speculation: Speculation,
    /// Fail to start unless the model has an MTP head
    #[arg(long, help_heading = SPECULATION)]
    pub enable_mtp: bool,
    /// The most tokens guessed for one sequence in one step, by any drafter [default: 16]
    #[arg(long, value_name = "TOKENS", help_heading = SPECULATION)]
    pub mtp_num_draft_tokens: Option<NonZeroUsize>,
    /// A smaller model with the same tokenizer, or a separately published MTP head, to guess with
    #[arg(long, value_name = "MODEL", help_heading = SPECULATION)]
    pub draft_model: Option<String>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", help_heading = SERVING)]
    pub host: String,
    /// The port for HTTP and gRPC; 0 picks a free one
    #[arg(long, default_value_t = 8000, help_heading = SERVING)]
    pub port: u16,
    /// The model's name in replies [default: MODEL]
    #[arg(long, value_name = "NAME", help_heading = SERVING)]
    pub served_model_name: Option<String>,
    /// The output limit of a request that states none [default: each API's own]
    #[arg(long, value_name = "TOKENS", help_heading = SERVING)]
    pub max_tokens: Option<NonZeroUsize>,
    /// End a request with an error after this many seconds [default: never]
    #[arg(long, value_name = "SECONDS", help_heading = SERVING)]
    pub timeout: Option<f64>,
    /// After SIGTERM or Ctrl-C, running requests have this many seconds to finish
    #[arg(long, value_name = "SECONDS", default_value_t = 25.0, help_heading = SERVING)]
    pub shutdown_timeout: f64,
    /// Close a connection that takes this many seconds to send a request's headers; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = 75.0, help_heading = SERVING)]
    pub idle_timeout: f64,
    /// Hosts from which image URLs are fetched, as HOST or HOST:PORT, separated by commas [default: none]
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = SERVING)]
    #[serde(deserialize_with = "crate::hosts::list")]
    pub allowed_media_domains: Vec<String>,
    /// The format in which the model writes tool calls
    #[arg(long, value_name = "FORMAT", default_value = "auto", help_heading = SERVING)]
    pub tool_call_parser: ToolCallParser,
    /// The format in which the model sets its reasoning apart
    #[arg(long, value_name = "FORMAT", default_value = "auto", help_heading = SERVING)]
    pub reasoning_parser: ReasoningParser,
    /// Always on; accepted so that command lines written for other servers work
    #[arg(long, default_value_t = true, help_heading = SERVING)]
    pub continuous_batching: bool,

    /// The key that clients must send. Other users can see flags, so prefer RUSSET_API_KEY [default: none]
    #[arg(long, value_name = "KEY", help_heading = ACCESS)]
    pub api_key: Option<ApiKey>,
    /// Web pages that may use the server, as SCHEME://HOST or SCHEME://HOST:PORT separated by commas, or * for all.
    /// The server answers to those hosts' names too [default: its own page]
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', help_heading = ACCESS)]
    #[serde(deserialize_with = "crate::hosts::list")]
    pub allowed_origins: Vec<String>,

    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = LOGS)]
    pub log_format: LogFormat,
    /// The least severe level that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = LOGS)]
    pub log_level: LogLevel,
}

impl Default for Options {
    fn default() -> Self {
        Self::parse_from(["russet"])
    }
}

impl Options {
    /// The command-line arguments of every setting, for [`Layers::flags`](crate::Layers::flags) to read back.
    pub fn flags() -> Vec<Arg> {
        let is_choice = |flag: &Arg| flag.get_action().takes_values() && !flag.get_possible_values().is_empty();
        Self::command().get_arguments().map(|flag| flag.clone().ignore_case(is_choice(flag))).collect()
    }

    /// Those of [`flags`](Self::flags) that take effect in a program that runs a model but serves no clients.
    pub fn engine_flags() -> Vec<Arg> {
        Self::flags().into_iter().filter(|flag| !matches!(flag.get_help_heading(), Some(SERVING | ACCESS))).collect()
    }
}
