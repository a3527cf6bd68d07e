//! The `russet` executable, as a user runs it.

mod access;
mod lifetime;
#[cfg(target_os = "linux")]
mod limits;
mod logs;
mod process;

use std::net::TcpListener;
use std::process::Command;

use process::{Process, json};

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny");

fn russet(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_russet"));
    command.env_clear().args(arguments);
    command
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, naming: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(code) && message.contains(naming), "{}: {message}", output.status);
}

#[test]
fn serve_reads_every_layer_logs_json_and_listens_on_loopback() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("model = '{TINY}'\nserved_model_name = 'file'\nport = 1")).unwrap();
    let mut command = russet(&["serve", "--config", file.path().to_str().unwrap(), "--port", "0", "--backend", "cpu"]);
    command.envs([("RUSSET_SERVED_MODEL_NAME", "variable"), ("RUSSET_LOG_FORMAT", "json"), ("RUSSET_PORT", "2")]);
    let server = Process::start(&mut command);
    assert_eq!(json(server.send("GET /v1/models", &[], "")).1["data"][0]["id"], "variable");
    server.signal("TERM");
    for line in server.assert_exits(0).lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string(), "{line}");
    }
}

#[test]
fn a_busy_port_fails_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_fails(&mut russet(&["serve", "./no-such-model", "--offline", "--port", &port]), 1, &format!("port {port}"));
    assert_fails(&mut russet(&["serve", "./no-such-model", "--offline", "--port", "0"]), 1, "no-such-model");
}

#[test]
fn bad_settings_name_their_origin() {
    assert_fails(&mut russet(&["serve", "--max-num-seqs", "0"]), 2, "--max-num-seqs");
    assert_fails(russet(&["serve"]).env("RUSSET_PROT", "1"), 2, "RUSSET_PROT");
    assert_fails(&mut russet(&["serve", "--config", "missing.toml"]), 2, "missing.toml");
}

#[test]
fn bench_runs_and_refuses_flags_that_would_have_no_effect() {
    let output =
        russet(&["bench", TINY, "--backend", "cpu", "--num-prompts", "3", "--max-tokens", "4"]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("Prompts: 3"), "{output:?}");

    assert_fails(&mut russet(&["bench", TINY, "--port", "1"]), 2, "--port");
    assert_fails(&mut russet(&["bench", "--ceilings", "--quantize", "4"]), 2, "--quantize");
    assert_fails(&mut russet(&["bench", TINY, "--api-key", "a"]), 1, "--api-key");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    assert_fails(&mut russet(&["bench", "--url", &url, "--workload", "single", "--threads", "1"]), 2, "--threads");
}

#[test]
fn bench_takes_the_step_size_for_images_only_with_an_image() {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
    let (sighted, image) = (format!("{fixtures}/idefics3"), format!("{fixtures}/images/grey.png"));
    let bench = |model: &str, flags: &[&str]| {
        russet(&[&["bench", model, "--backend", "cpu", "--max-tokens", "2"], flags].concat())
    };
    let prompt_tokens = |flags: &[&str]| -> usize {
        let output = bench(&sighted, flags).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let count = text.lines().find_map(|line| line.strip_prefix("  Total prompt tokens: "));
        count.unwrap_or_else(|| panic!("{output:?}")).parse().unwrap()
    };
    let step = "--mllm-prefill-step-size=16";
    // Each of the ten prompts gains at least 16 image tokens.
    assert!(prompt_tokens(&["--seed=1", "--image", &image, step]) >= prompt_tokens(&["--seed=1"]) + 10 * 16);

    assert_fails(&mut bench(&sighted, &[step]), 1, "--image");
    assert_fails(&mut bench(&sighted, &["--image", "missing.png"]), 1, "missing.png");
    assert_fails(&mut bench(TINY, &["--image", &image]), 1, "image");
}
