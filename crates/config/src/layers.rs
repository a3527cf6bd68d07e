//! Stacking sources of settings, and remembering where each key came from.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;

use clap::ArgMatches;
use clap::parser::ValueSource;
use figment::error::{Kind, OneOf};
use figment::providers::{Format, Toml};
use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};

use crate::{Error, Options, Settings};

const VARIABLE_PREFIX: &str = "RUSSET_";
/// The key whose value no message may show.
const SECRET: &str = "api_key";

/// Sources of settings over the defaults. A later source overrides an earlier one, key by key.
#[derive(Clone, Default)]
pub struct Layers(Figment);

/// Leaves out the values, since the API key may be among them.
impl fmt::Debug for Layers {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.0.metadata().map(|source| &source.name)).finish()
    }
}

impl Layers {
    /// The defaults alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a TOML file. Its keys may be spelled with `_` or, like the flags, with `-`.
    pub fn file(mut self, path: &Path) -> Result<Self, Error> {
        let unreadable = |reason: String| Error::File { path: path.into(), reason };
        let text = std::fs::read_to_string(path).map_err(|error| unreadable(error.to_string()))?;
        let table: Dict = Toml::from_str(&text)
            .map_err(|error| unreadable(not_toml(&text, error.span().map_or(0, |span| span.start), error.message())))?;
        for (spelling, value) in &table {
            let key = spelling.replace('-', "_");
            if key != *spelling && table.contains_key(&key) {
                return Err(unreadable(format!("it sets both `{spelling}` and `{key}`; keep one")));
            }
            self = self.with(key, value.clone(), format!("from {}", path.display()));
        }
        Ok(self)
    }

    /// Adds the `RUSSET_*` ones among `variables`, usually [`std::env::vars_os`].
    ///
    /// An empty one counts as unset, except the API key's: a secret that went missing must not open the server.
    pub fn environment<S: AsRef<OsStr>>(mut self, variables: impl IntoIterator<Item = (S, S)>) -> Self {
        for (name, value) in variables {
            let (name, value) = (name.as_ref().to_string_lossy(), value.as_ref().to_string_lossy());
            let key = name.strip_prefix(VARIABLE_PREFIX).map(str::to_lowercase);
            if let Some(key) = key.filter(|key| !value.is_empty() || key == SECRET) {
                self = self.with(key, value.into_owned().into(), format!("from {name}"));
            }
        }
        self
    }

    /// Adds those of `flags`, taken from [`Options::flags`], that the user typed. Their defaults override nothing.
    pub fn flags(mut self, flags: &[clap::Arg], matches: &ArgMatches) -> Self {
        for flag in flags {
            let key = flag.get_id().as_str();
            if matches.value_source(key) != Some(ValueSource::CommandLine) {
                continue;
            }
            let origin = flag.get_long().map_or("from the command line".into(), |long| format!("from --{long}"));
            // Only a list's flag keeps more than its last value.
            let values: Vec<_> = matches.get_raw(key).into_iter().flatten().map(OsStr::to_string_lossy).collect();
            self = self.with(key.into(), values.join(",").into(), origin);
        }
        self
    }

    /// Merges the sources and validates the result.
    pub fn build(&self) -> Result<Settings, Error> {
        // Variables and flags are text; a lossy extraction reads it as a number or a boolean where the key needs one.
        let options: Options = self.0.extract_lossy().map_err(|error| self.explain(error))?;
        Settings::validate(options, |key| self.origin(key))
    }

    fn with(self, key: String, mut value: Value, origin: String) -> Self {
        if let Value::String(_, text) = &mut value
            && Options::flags().iter().any(|flag| flag.get_id() == key.as_str() && flag.is_ignore_case_set())
        {
            text.make_ascii_lowercase();
        }
        Self(self.0.merge(Entry { key, value, origin }))
    }

    fn origin(&self, key: &str) -> String {
        self.0.find_metadata(key).map_or("by default".into(), |metadata| metadata.name.to_string())
    }

    fn explain(&self, error: figment::Error) -> Error {
        let key = error.path.first().cloned().unwrap_or_default();
        let origin = error.metadata.map_or_else(|| self.origin(&key), |metadata| metadata.name.into_owned());
        let plain = |expected: &str| match expected {
            "a nonzero usize" => "a whole number above 0".into(),
            "u16" => "a whole number from 0 to 65535".into(),
            "u8" => "a small whole number".into(),
            "f64" => "a number".into(),
            other => other.to_owned(),
        };
        let problem = match error.kind {
            _ if key == SECRET => "must be one string, in quotes".into(),
            Kind::UnknownField(_, known) => format!("no such setting; expected {}", OneOf(known)),
            Kind::UnknownVariant(found, known) => format!("must be {}, not `{found}`", OneOf(known)),
            Kind::InvalidType(found, expected) | Kind::InvalidValue(found, expected) => {
                format!("must be {}, not {found}", plain(&expected))
            }
            other => other.to_string(),
        };
        Error::Key { key, origin, problem }
    }
}

/// Describes the fault at the byte `at`. The parser's own report quotes the line, which may hold the API key.
fn not_toml(text: &str, at: usize, message: &str) -> String {
    let (before, rest) = text.split_at(text.floor_char_boundary(at));
    let (line, column) = before.split('\n').fold((0, 0), |(line, _), text| (line + 1, text.chars().count() + 1));
    // A no-break space, a curly quote or a lone carriage return is hard to see in an editor.
    let odd = rest.replace("\r\n", "\n").chars().next().filter(|&it| !it.is_ascii_graphic() && !" \t\n".contains(it));
    let odd = odd.map(|it| format!("found the character U+{:04X}", u32::from(it)));
    let causes: Vec<_> = message.lines().chain(odd.as_deref()).collect();
    format!("it is not TOML at line {line}, column {column}: {}", causes.join("; "))
}

/// One key from one source. Each is a provider of its own, so that an error can name the very variable or flag.
struct Entry {
    key: String,
    value: Value,
    origin: String,
}

impl Provider for Entry {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.origin.clone())
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        Ok(Profile::Default.collect(Dict::from([(self.key.clone(), self.value.clone())])))
    }
}
