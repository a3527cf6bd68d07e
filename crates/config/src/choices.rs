//! The values of settings that choose among a few names.

use clap::ValueEnum;
use serde::Deserialize;

/// What runs the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// MLX on Apple Silicon, the CPU elsewhere
    Auto,
    /// Russet's own CPU kernels
    Cpu,
    /// Apple's MLX
    Mlx,
}

impl Backend {
    /// Whether this choice means MLX on the platform that the program was built for.
    pub fn is_mlx(self) -> bool {
        match self {
            Self::Auto => cfg!(all(target_os = "macos", target_arch = "aarch64")),
            Self::Cpu => false,
            Self::Mlx => true,
        }
    }
}

/// The instruction set of the CPU backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isa {
    /// The best that the processor has
    Auto,
    /// AVX-512 with VNNI and BF16
    Avx512,
    /// AVX2
    Avx2,
    /// Arm NEON with dot products
    Neon,
    /// Plain Rust, for any processor
    Portable,
}

/// Whether tokens are guessed ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speculation {
    /// Prompt lookup, and the model's MTP head or the draft model, as deep as pays
    Auto,
    /// One token a step
    Off,
}

/// The format of tool calls. The aliases are other servers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum ToolCallParser {
    /// The one that the chat template writes
    Auto,
    /// Refuse tools
    None,
    /// JSON in tags, as Qwen2.5 and Qwen3 write
    Hermes,
    /// XML, as Qwen3.5 writes
    #[serde(alias = "qwen3_coder")]
    #[value(alias = "qwen3_coder")]
    Qwen3Xml,
    /// Bare JSON, as Llama 3 writes
    Llama3Json,
    /// Any generation of Mistral's
    Mistral,
    /// GPT-OSS's
    #[serde(alias = "openai")]
    #[value(alias = "openai")]
    Harmony,
}

/// The format of reasoning. The aliases are other servers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningParser {
    /// The one that the chat template writes
    Auto,
    /// Leave reasoning in the answer
    None,
    /// Tags before the answer, as Qwen3 and Qwen3.5 write
    #[serde(alias = "qwen3", alias = "deepseek_r1")]
    #[value(alias = "qwen3", alias = "deepseek_r1")]
    Think,
    /// GPT-OSS's
    #[serde(alias = "openai_gptoss")]
    #[value(alias = "openai_gptoss")]
    Harmony,
}

/// How log lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// For people
    Text,
    /// One JSON object a line
    Json,
}

/// How much is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the usual levels; comments here would be printed by --help")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}
