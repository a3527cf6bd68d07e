//! Russet's settings: defaults, then a TOML file, then `RUSSET_*` variables, then flags.
//!
//! [`Options`] declares every setting once. [`Settings`] is a set of options that passed validation, built from
//! [`Layers`] or straight from code:
//!
//! ```
//! use russet_config::{Options, Settings};
//!
//! let settings = Settings::new(Options { port: 9000, ..Options::default() })?;
//! assert_eq!(settings.port, 9000);
//!
//! let error = Settings::new(Options { quantize: Some(3), ..Options::default() }).unwrap_err();
//! assert_eq!(error.to_string(), "`quantize` (set in code): must be 4 or 8, not 3");
//! # Ok::<(), russet_config::Error>(())
//! ```

#![forbid(unsafe_code)]

mod choices;
mod hosts;
mod key;
mod layers;
mod options;
mod settings;

use std::path::PathBuf;

pub use choices::{Backend, Isa, LogFormat, LogLevel, ReasoningParser, Speculation, ToolCallParser};
pub use key::ApiKey;
pub use layers::Layers;
pub use options::Options;
pub use settings::Settings;

/// Why settings could not be built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings file is unreadable or is not TOML.
    #[error("cannot read the settings file {}: {reason}", path.display())]
    File {
        /// The file as it was named.
        path: PathBuf,
        /// What the system or the TOML parser said.
        reason: String,
    },
    /// A key is unknown, has a bad value or contradicts another.
    #[error("`{key}` ({origin}): {problem}")]
    Key {
        /// The key, spelled as in a TOML file.
        key: String,
        /// The file, variable or flag that set it.
        origin: String,
        /// What is wrong, and the remedy.
        problem: String,
    },
}
