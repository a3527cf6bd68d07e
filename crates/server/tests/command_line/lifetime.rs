//! Signals, and connections that would stay for ever.

use std::io::{Read, read_to_string};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use russet_grpc::proto::{GenerateRequest, Params};
use russet_grpc::tonic::Code;
use serde_json::json;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::process::{Process, json, serve, text, wait_until};
use crate::russet;

const COMPLETE: &str = "POST /v1/completions";
/// Longer than any test waits.
const NO_HURRY: &str = "--shutdown-timeout=1000";

/// A request that no test waits for.
fn endless(stream: bool) -> String {
    json!({"prompt": "a", "n": 128, "max_tokens": 8000, "ignore_eos": true, "stream": stream}).to_string()
}

/// One whose stream soon fills every buffer.
fn bulky() -> String {
    json!({"prompt": "a", "n": 32, "max_tokens": 8000, "ignore_eos": true, "stream": true, "logprobs": 20}).to_string()
}

fn endless_call() -> GenerateRequest {
    let params = Params { n: Some(128), max_tokens: Some(8000), ignore_eos: true, ..Params::default() };
    GenerateRequest { prompts: vec!["a".into()], params: Some(params) }
}

/// Sends `body`, reads nothing, and waits until the work has begun.
fn occupy(server: &Process, body: &str) -> TcpStream {
    let head = format!("{COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}", body.len());
    let connection = server.connect(&format!("{head}\r\n\r\n{body}"));
    let has_begun = |line: &str| line.starts_with("vllm:generation_tokens_total") && !line.ends_with(" 0");
    wait_until(|| text(server.send("GET /metrics", &[], "")).1.lines().any(has_begun));
    connection
}

#[tokio::test]
async fn a_signal_refuses_new_requests_and_lets_admitted_ones_finish() {
    for signal in ["TERM", "INT"] {
        let mut server = Process::start(&mut serve(&["--max-num-seqs=1", NO_HURRY]));
        let mut watch = server.health().await.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
        let ahead = occupy(&server, &endless(false));
        let body = json!({
            "prompt": "a", "max_tokens": 300, "ignore_eos": true, "stream": true, "stream_options": {"include_usage": true},
        });
        let admitted = server.send(COMPLETE, &[], &body.to_string());

        server.signal(signal);
        server.wait_for_log("shutting down");
        assert_eq!(server.send("GET /health", &[], "").status(), 503);
        let (status, reply) = json(server.send(COMPLETE, &[], &body.to_string()));
        assert_eq!((status, &reply["error"]["retryable"]), (503, &json!(true)));
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
        assert_eq!(watch.message().await.unwrap(), None);
        let health = server.health().await.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::NotServing);
        let mut client = russet_grpc::connect(server.url()).await.unwrap();
        assert_eq!(client.generate(endless_call()).await.unwrap_err().code(), Code::Unavailable);

        drop(ahead);
        let (_, events) = text(admitted);
        assert!(events.contains(r#""completion_tokens":300"#) && events.ends_with("data: [DONE]\n\n"), "{events}");
        server.assert_exits(0);
    }
}

#[tokio::test]
async fn requests_that_outlast_the_drain_get_an_error() {
    let server = Process::start(&mut serve(&["--max-num-seqs=1", "--shutdown-timeout=0.1"]));
    let unstreamed = occupy(&server, &endless(false));
    let streamed = server.send(COMPLETE, &[], &endless(true));
    let mut client = russet_grpc::connect(server.url()).await.unwrap();
    let mut events = client.generate_stream(endless_call()).await.unwrap().into_inner();
    server.signal("TERM");

    let status = events.message().await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("shut"), "{status}");
    assert!(text(streamed).1.contains(status.message()));
    let reply = read_to_string(unstreamed).unwrap();
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains(status.message()), "{reply}");
    server.assert_exits(0);
}

#[test]
fn a_second_signal_ends_the_process_at_once() {
    let mut server = Process::start(&mut serve(&["--max-num-seqs=1", NO_HURRY]));
    let _running = occupy(&server, &endless(false));
    server.signal("TERM");
    server.wait_for_log("shutting down");
    server.signal("INT");
    server.assert_exits(130);
}

#[tokio::test]
async fn clients_that_do_nothing_hold_up_no_shutdown() {
    let server = Process::start(&mut serve(&["--idle-timeout=0", NO_HURRY]));
    let mut kept_alive = server.connect("GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n");
    kept_alive.read_exact(&mut [0]).unwrap();
    let upload = format!("{COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{");
    let _stalled = ["", "GET /health HT", &upload].map(|text| server.connect(text));
    // This runtime does not run again, so the client answers nothing.
    let _watch = server.health().await.watch(HealthCheckRequest::default()).await.unwrap();
    let _unread = occupy(&server, &bulky());
    server.signal("TERM");
    server.assert_exits(0);
}

#[test]
fn a_signal_during_a_download_ends_the_process() {
    let (hub, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let mut command = russet(&["serve", "someone/model", "--port=0", "--backend=cpu"]);
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("HF_HOME", cache.path());
    let server = Process::spawn(&mut command);
    hub.set_nonblocking(true).unwrap();
    let mut unanswered = Vec::new();
    wait_until(|| hub.accept().map(|connection| unanswered.push(connection)).is_ok());
    server.signal("TERM");
    server.assert_exits(0);
}

#[tokio::test]
async fn the_idle_limit_ends_connections_without_a_request_and_no_others() {
    let server = Process::start(&mut serve(&["--max-num-seqs=1", "--idle-timeout=1", "--timeout=4"]));
    let http2 = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let kept_alive = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let idle =
        ["", "GET /health HTTP/1.1\r\nHost: l", "PRI * HTTP/2", http2, kept_alive].map(|text| server.connect(text));

    let slow = occupy(&server, &endless(false));
    let mut client = russet_grpc::connect(server.url()).await.unwrap();
    assert_eq!(client.generate(endless_call()).await.unwrap_err().code(), Code::DeadlineExceeded);
    assert!(read_to_string(slow).unwrap().starts_with("HTTP/1.1 504"));
    for mut connection in idle {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_client_that_never_reads_is_dropped_in_the_end() {
    let mut server = Process::start(&mut serve(&["--idle-timeout=0.5"]));
    let _unread = occupy(&server, &bulky());
    // A request has its line when nothing of it is left.
    server.wait_for_log("/v1/completions");
}

#[test]
fn a_low_limit_on_open_files_is_raised_or_else_survived() {
    let start = |limit: &str| {
        let (russet, script) = (serve(&["--idle-timeout=0"]), format!(r#"ulimit {limit} && exec "$0" "$@""#));
        let mut shell = Command::new("/bin/sh");
        let server =
            Process::start(shell.env_clear().args(["-c", &script]).arg(russet.get_program()).args(russet.get_args()));
        let crowd: Vec<_> = (0..60).map(|_| server.connect("")).collect();
        (server, crowd)
    };
    let (server, crowd) = start("-Sn 40");
    assert_eq!(server.send("GET /health", &[], "").status(), 200);
    drop(crowd);

    let (mut server, crowd) = start("-n 40");
    server.wait_for_log("ulimit");
    drop(crowd);
    assert_eq!(server.send("GET /health", &[], "").status(), 200);
}
