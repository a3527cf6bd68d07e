//! The command line.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use russet_config::{Layers, Options, Settings};

/// What to do with the settings.
pub enum Action {
    Serve,
    Bench(Box<russet_bench::Options>),
}

/// Reads the process's arguments and environment. Exits if the arguments ask for help or are malformed.
pub fn parse() -> Result<(Action, Settings), russet_config::Error> {
    match command().get_matches().subcommand() {
        Some(("bench", matches)) => {
            let options = russet_bench::Options::from_arg_matches(matches).unwrap_or_else(|error| error.exit());
            Ok((Action::Bench(Box::new(options)), settings(&Options::engine_flags(), matches)?))
        }
        Some((_, matches)) => Ok((Action::Serve, settings(&Options::flags(), matches)?)),
        None => unreachable!("a subcommand is required"),
    }
}

fn command() -> Command {
    let file = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("A TOML file of settings, which RUSSET_* variables and flags override");
    let serve = Command::new("serve").arg(&file).args(Options::flags());

    // Against a URL no model runs here, and the ceilings depend only on the processor.
    let in_process = Options::engine_flags().into_iter().chain([file]).map(|flag| match flag.get_id().as_str() {
        "log_format" | "log_level" => flag,
        "config" | "backend" | "threads" | "isa" => flag.conflicts_with("url"),
        _ => flag.conflicts_with_all(["url", "ceilings"]),
    });
    let bench = russet_bench::Options::augment_args(Command::new("bench").args(in_process));

    Command::new("russet")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .args_override_self(true)
        .subcommand(serve.about("Serve a model over HTTP and gRPC"))
        .subcommand(bench.about("Measure a model in this process, or any OpenAI-style server"))
}

fn settings(flags: &[Arg], matches: &ArgMatches) -> Result<Settings, russet_config::Error> {
    let layers = match matches.get_one::<PathBuf>("config") {
        Some(path) => Layers::new().file(path)?,
        None => Layers::new(),
    };
    layers.environment(std::env::vars_os()).flags(flags, matches).build()
}
