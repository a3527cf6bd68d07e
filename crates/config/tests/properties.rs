//! Whatever a file, a variable or a flag holds, the result is settings that can be used, or an error that names its source.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use russet_config::{Error, Layers, Options, Settings};

fn key() -> impl Strategy<Value = String> {
    let known: Vec<_> = Options::flags().iter().map(|flag| flag.get_id().to_string()).collect();
    prop_oneof![9 => select(known), 1 => "[a-z_.-]{0,8}"]
}

/// Text that is a value of TOML's, or nearly one.
fn value() -> impl Strategy<Value = String> {
    let edges = "0 1 -1 4 65536 9223372036854775807 18446744073709551615 1e-320 1e19 1e308 nan inf -inf true off cpu \
        '' '*' 'a.b' 'http://a:1' [] [1] ['a',''] {a=1} 1979-05-27 , é";
    prop_oneof![4 => select(edges.split(' ').map(String::from).collect::<Vec<_>>()), 1 => ".{0,12}"]
}

/// Calls everything that the server derives from settings.
fn check(result: Result<Settings, Error>, source: &str) {
    match result {
        Ok(settings) => {
            let _ = (settings.model_name(), settings.request_timeout(), settings.drain_time(), settings.idle_time());
            assert!(settings.cache_memory_bytes() != Some(0) && settings.mlx_wired_limit_bytes() != Some(0));
            assert_eq!(Settings::new((*settings).clone()).ok(), Some(settings));
        }
        Err(error) => assert!(error.to_string().contains(source), "{error}"),
    }
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn in_a_file(entries in prop::collection::vec((key(), value()), 1..3)) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines: String = entries.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        std::fs::write(&file, lines).unwrap();
        check(Layers::new().file(file.path()).and_then(|layers| layers.build()), file.path().to_str().unwrap());
    }

    #[test]
    fn in_variables(entries in prop::collection::vec((key(), value()), 1..3)) {
        let variables = entries.into_iter().map(|(key, value)| (format!("RUSSET_{}", key.to_uppercase()), value));
        check(Layers::new().environment(variables).build(), "RUSSET_");
    }

    #[test]
    fn in_flags(key in key(), value in value()) {
        let flags = Options::flags();
        let command = clap::Command::new("test").no_binary_name(true).args(&flags);
        let flag = format!("--{}", key.replace('_', "-"));
        if let Ok(matches) = command.try_get_matches_from([format!("{flag}={value}")]) {
            check(Layers::new().flags(&flags, &matches).build(), &flag);
        }
    }
}
