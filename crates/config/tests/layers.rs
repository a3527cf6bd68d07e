//! The order of the layers, and errors that name a key and its origin.

use std::num::NonZeroUsize;
use std::time::Duration;

use russet_config::{Backend, Error, Isa, Layers, LogFormat, Options, Settings};

fn load(file: &str, variables: &[(&str, &str)], arguments: &str) -> Result<Settings, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("russet.toml");
    std::fs::write(&path, file).unwrap();
    let flags = Options::flags();
    let command = clap::Command::new("test").no_binary_name(true).args(&flags);
    let matches = command.try_get_matches_from(arguments.split_whitespace()).unwrap();
    Layers::new().file(&path)?.environment(variables.iter().copied()).flags(&flags, &matches).build()
}

#[track_caller]
fn assert_names(result: Result<Settings, Error>, parts: &[&str]) {
    let message = result.expect_err("should be refused").to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} should mention {part:?}");
    }
}

#[test]
fn defaults_are_valid_and_listen_on_loopback() {
    let settings = load("", &[("PATH", "/bin")], "").unwrap();
    assert_eq!(settings, Settings::default());
    assert_eq!((settings.host.as_str(), settings.port), ("127.0.0.1", 8000));
    assert_eq!(settings.model_name(), "HuggingFaceTB/SmolLM2-360M-Instruct");
}

#[test]
fn each_layer_overrides_the_one_below_key_by_key() {
    let file = "port = 1\nmax_num_seqs = 1\nmax_tokens = 1\noffline = true\nlog_format = 'json'";
    let variables = [("RUSSET_PORT", "2"), ("RUSSET_MAX_NUM_SEQS", "2"), ("RUSSET_TIMEOUT", "1.5")];
    let settings = load(file, &variables, "my/model --port 3 --disable-prefix-cache --continuous-batching").unwrap();
    assert_eq!((settings.port, settings.max_num_seqs.get(), settings.max_tokens), (3, 2, NonZeroUsize::new(1)));
    assert_eq!((settings.model.as_str(), settings.log_format), ("my/model", LogFormat::Json));
    assert_eq!(settings.request_timeout(), Some(Duration::from_millis(1500)));
    assert!(settings.offline && settings.disable_prefix_cache);
}

#[test]
fn values_are_read_as_people_write_them() {
    let file = "\u{feff}# saved on Windows\r\ncache-memory-mb = 64\r\ntimeout = 30\r\nport = \"81\"\r\n";
    let variables = [("RUSSET_SERVED_MODEL_NAME", "007"), ("RUSSET_OFFLINE", "1"), ("RUSSET_THREADS", "")];
    let settings = load(file, &variables, "--backend cpu --quantize 4").unwrap();
    assert_eq!((settings.cache_memory_bytes(), settings.port), (Some(64 << 20), 81));
    assert_eq!(settings.request_timeout(), Some(Duration::from_secs(30)));
    assert_eq!((settings.model_name(), settings.offline, settings.threads), ("007", true, None));
    assert_eq!((settings.backend, settings.quantize), (Backend::Cpu, Some(4)));
}

#[test]
fn choices_may_be_in_capitals_and_names_keep_theirs() {
    let variables = [("RUSSET_LOG_FORMAT", "JSON"), ("RUSSET_SERVED_MODEL_NAME", "CPU")];
    let settings = load("backend = 'CPU'", &variables, "--isa Portable").unwrap();
    assert_eq!((settings.backend, settings.isa, settings.log_format), (Backend::Cpu, Isa::Portable, LogFormat::Json));
    assert_eq!(settings.model_name(), "CPU");
}

#[test]
fn unknown_keys_name_their_origin() {
    assert_names(load("prot = 1", &[], ""), &["`prot`", "russet.toml", "no such setting", "`port`"]);
    assert_names(load("[server]\nport = 1", &[], ""), &["`server`", "russet.toml", "no such setting"]);
    assert_names(load("", &[("RUSSET_THREDS", "2")], ""), &["`threds`", "RUSSET_THREDS"]);
}

#[test]
fn every_size_refuses_zero() {
    let sizes = "threads mlx_wired_limit_mb cache_memory_mb prefill_step_size max_num_seqs max_queued_seqs max_tokens";
    for key in sizes.split(' ').chain(["mllm_prefill_step_size", "mtp_num_draft_tokens", "timeout"]) {
        assert_names(load(&format!("{key} = 0"), &[], ""), &[&format!("`{key}`"), "russet.toml", "above 0"]);
        let variable = format!("RUSSET_{}", key.to_uppercase());
        assert_names(load("", &[(&variable, "0")], ""), &[&format!("`{key}`"), &variable, "above 0"]);
    }
}

#[test]
fn bad_values_say_what_would_do() {
    assert_names(load("port = 70000", &[], ""), &["`port`", "russet.toml", "65535"]);
    assert_names(load("", &[("RUSSET_BACKEND", "cuda")], ""), &["`backend`", "RUSSET_BACKEND", "`cpu`", "cuda"]);
    assert_names(load("", &[], "--quantize 5"), &["`quantize`", "--quantize", "4 or 8"]);
    assert_names(load("", &[], "--timeout NaN"), &["`timeout`", "--timeout"]);
    assert_names(load("", &[], "--cache-memory-mb 18446744073709551615"), &["--cache-memory-mb", "at most"]);
    assert_names(load("model = ''", &[], ""), &["`model`", "russet.toml", "empty"]);
    assert_names(load("continuous_batching = false", &[], ""), &["`continuous_batching`", "`max_num_seqs`"]);
}

#[test]
fn contradictions_name_both_keys_and_both_origins() {
    assert_names(load("threads = 2", &[], "--backend mlx"), &["`threads`", "russet.toml", "`backend`", "--backend"]);
    assert_names(load("backend = 'mlx'", &[("RUSSET_ISA", "avx2")], ""), &["RUSSET_ISA", "russet.toml"]);
    assert_names(load("", &[], "--backend cpu --mlx-wired-limit-mb 9"), &["--mlx-wired-limit-mb", "--backend"]);
    let options = Options { backend: Backend::Mlx, threads: NonZeroUsize::new(2), ..Options::default() };
    assert_names(Settings::new(options), &["`threads` (set in code)", "`backend`"]);
}

#[test]
fn settings_of_speculation_contradict_turning_it_off() {
    for flag in ["--enable-mtp", "--mtp-num-draft-tokens 2", "--draft-model small"] {
        let name = flag.split(' ').next().unwrap();
        let key = format!("`{}`", name[2..].replace('-', "_"));
        assert_names(load("speculation = 'off'", &[], flag), &[&key, name, "`speculation`", "russet.toml"]);
        assert!(load("speculation = 'off'", &[("RUSSET_SPECULATION", "auto")], flag).is_ok());
    }
    assert_names(load("", &[], "--mtp-num-draft-tokens 33"), &["`mtp_num_draft_tokens`", "at most 32"]);
}

#[test]
fn media_hosts_are_a_list_in_every_layer() {
    let hosts = |file, variables, flags| load(file, variables, flags).unwrap().allowed_media_domains.clone();
    let (file, all) =
        ("allowed_media_domains = ['a.test', '[::1]:80', '127.0.0.1']", ["a.test", "[::1]:80", "127.0.0.1"]);
    assert!(hosts("", &[], "").is_empty());
    assert_eq!(hosts(file, &[], ""), all);
    assert_eq!(hosts("", &[("RUSSET_ALLOWED_MEDIA_DOMAINS", "a.test, [::1]:80 127.0.0.1")], ""), all);
    assert_eq!(hosts("", &[], "--allowed-media-domains a.test,[::1]:80 --allowed-media-domains 127.0.0.1"), all);
    assert_eq!(hosts(file, &[], "--allowed-media-domains b.test"), ["b.test"]);
    for entry in ["*", "*.a.test", ".a.test", "https://a.test", "a.test/images", "a.test:http", "::1"] {
        let flags = format!("--allowed-media-domains {entry}");
        assert_names(load("", &[], &flags), &["`allowed_media_domains`", "--allowed-media-domains", entry]);
    }
}

#[test]
fn origins_have_a_scheme_and_no_path() {
    let good = "*,https://A.test/,http://[::1]:3000,chrome-extension://abc";
    assert_eq!(load("", &[("RUSSET_ALLOWED_ORIGINS", good)], "").unwrap().allowed_origins.join(","), good);
    for entry in ["a.test", "localhost:3000", "null", "https://*.a.test", "https://a.test/app", "://a.test"] {
        assert_names(load("", &[], &format!("--allowed-origins {entry}")), &["--allowed-origins", entry]);
    }
}

#[test]
fn a_key_that_is_empty_or_cannot_be_sent_is_refused_in_every_layer() {
    assert_names(load("api_key = ' '", &[], ""), &["`api_key`", "russet.toml", "empty"]);
    assert_names(load("api_key = 'good'", &[("RUSSET_API_KEY", "")], ""), &["RUSSET_API_KEY", "empty"]);
    assert_names(load("", &[], "--api-key="), &["--api-key", "empty"]);
    assert_names(load("", &[], "--api-key clé"), &["--api-key", "ASCII"]);
    let settings = load("", &[("RUSSET_API_KEY", "007\r\n")], "").unwrap();
    assert_eq!(settings.api_key.as_ref().unwrap().expose(), "007");
}

#[test]
fn nothing_prints_the_key() {
    let values = ["7731", "7731.5", "['7731']", "{ a = '7731' }", "sk-7731", "'7731", "'7731é'", "'7731' x"];
    let others = ["apikey = '7731'", "api_key: 7731", "api_key = '7731'\napi_key = '7731'", "[a]\napi_key = '7731'"];
    for file in values.map(|value| format!("api_key = {value}")).into_iter().chain(others.map(String::from)) {
        let error = load(&file, &[], "").unwrap_err();
        assert!(!format!("{error} {error:?}").contains("7731"), "{error}");
    }
    let layers = Layers::new().environment([("RUSSET_API_KEY", "7731")]);
    assert!(!format!("{layers:?} {:?}", layers.build().unwrap()).contains("7731"));
}

#[test]
fn waits_may_be_zero_but_not_negative() {
    let settings = load("shutdown_timeout = 0\nidle_timeout = 0", &[], "").unwrap();
    assert_eq!((settings.drain_time(), settings.idle_time()), (Duration::ZERO, None));
    assert_names(load("shutdown_timeout = -1", &[], ""), &["`shutdown_timeout`", "from 0 seconds"]);
    assert_names(load("idle_timeout = nan", &[], ""), &["`idle_timeout`", "from 0 seconds"]);
}

#[test]
fn a_bad_file_is_named() {
    assert_names(load("port = 1\nhost = localhost", &[], ""), &["russet.toml", "line 2, column 8"]);
    assert_names(load("port =\u{a0}1", &[], ""), &["line 1, column 7", "U+00A0"]);
    assert_names(load("# old Mac\rport = 1", &[], ""), &["line 1", "U+000D"]);
    assert_names(load("max-tokens = 1\nmax_tokens = 2", &[], ""), &["russet.toml", "`max-tokens`", "`max_tokens`"]);
    assert_names(Layers::new().file("missing.toml".as_ref()).and_then(|layers| layers.build()), &["missing.toml"]);
}

#[test]
fn engine_flags_leave_out_what_only_a_server_uses() {
    let flags = Options::engine_flags();
    let has = |key: &str| flags.iter().any(|flag| flag.get_id() == key);
    assert!(has("model") && has("threads") && has("max_num_seqs"));
    assert!(!has("port") && !has("timeout") && !has("served_model_name") && !has("max_tokens") && !has("api_key"));
}
