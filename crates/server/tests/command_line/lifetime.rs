//! Signals, and connections that would stay for ever.

use std::io::{Read, read_to_string};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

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
const REFUSALS: &str = "russet:overload_refusals_total";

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
    let connection = server.post("/v1/completions", body);
    wait_until(|| server.metric("vllm:generation_tokens_total") > 0.0);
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
    assert!(server.assert_exits(130).contains("/v1/completions"));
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
    server.signal("TERM");
    server.assert_exits(0);
}

#[test]
fn a_drain_waits_for_clients_that_read_slowly() {
    // Each reply is larger than a socket's buffers.
    let echoed = json!({"prompt": vec![20; 500], "n": 10, "max_tokens": 1, "echo": true, "logprobs": 128});
    let paused = json!({"prompt": "a", "max_tokens": 5000, "ignore_eos": true, "logprobs": 128, "stream": true});
    // This one has too few values to keep room, so the connection is handed all of it at once.
    let messages = json!([{"role": "user", "content": "a"}]);
    let chat =
        json!({"messages": messages, "max_tokens": 1000, "ignore_eos": true, "logprobs": true, "top_logprobs": 128});
    let cases = [(COMPLETE, echoed, "}"), (COMPLETE, paused, "[DONE]\n\n"), ("POST /v1/chat/completions", chat, "}")];
    let cases = cases.map(|(route, body, end)| {
        let server = Process::start(&mut serve(&[NO_HURRY]));
        let reply = server.send(route, &[], &body.to_string());
        wait_until(|| server.metric("vllm:generation_tokens_total") > 0.0);
        wait_until(|| server.metric("vllm:num_requests_running") == 0.0);
        server.signal("TERM");
        (server, reply, end)
    });
    // Longer than a connection without a reply is given.
    std::thread::sleep(Duration::from_secs(3));
    for (server, reply, end) in cases {
        let (status, reply) = text(reply);
        assert!(status == 200 && reply.ends_with(end) && !reply.contains("shut down"));
        server.assert_exits(0);
    }
}

#[tokio::test]
async fn paused_streams_fail_at_the_limit_and_have_their_lines() {
    let mut server = Process::start(&mut serve(&["--shutdown-timeout=0.1"]));
    let _unread = occupy(&server, &bulky());
    let params = Params { n: Some(4), logprobs: Some(128), ..endless_call().params.unwrap() };
    let mut client = russet_grpc::connect(server.url()).await.unwrap();
    let _call = client.generate_stream(GenerateRequest { params: Some(params), ..endless_call() }).await.unwrap();
    wait_until(|| server.metric("russet:num_requests_paused") == 36.0);
    server.signal("TERM");
    server.wait_for_log("outlasted");
    let log = server.assert_exits(0);
    assert_eq!(log.matches(r#"outcome="failed" error="unavailable""#).count(), 2, "{log}");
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
fn queued_scores_leave_the_room_for_reading_to_others() {
    let server = Process::start(&mut serve(&["--max-num-seqs=1"]));
    let _ahead = occupy(&server, &endless(false));
    // Each claims an eighth of the room while it is parsed.
    let body = json!({"items": ["a"], "label_token_ids": [1], "unknown": vec![0; 260_000]}).to_string();
    let queue = |_| {
        let before = server.metric("vllm:num_requests_waiting");
        let score = server.post("/v1/score", &body);
        wait_until(|| server.metric("vllm:num_requests_waiting") + server.metric(REFUSALS) != before);
        score
    };
    let _queued: Vec<_> = (0..12).map(queue).collect();
    assert_eq!(server.metric(REFUSALS), 0.0);
}

#[test]
fn unread_replies_keep_out_only_large_ones_until_they_are_dropped() {
    let server = Process::start(&mut serve(&[]));
    // Each takes room for 8 million values, and stops at its first token.
    let large = json!({
        "prompt": vec![20; 500], "echo": true, "n": 8, "max_tokens": 7400, "logprobs": 128,
        "logit_bias": {"7": 100}, "stop_token_ids": [7],
    });
    let status = |body: &serde_json::Value| text(server.send(COMPLETE, &[], &body.to_string())).0;
    let mut unread = Vec::from([(); 2].map(|()| server.send(COMPLETE, &[], &large.to_string())));
    assert!(unread.iter().all(|reply| reply.status() == 200 && reply.headers().contains_key("content-length")));
    assert_eq!((status(&large), server.metric(REFUSALS)), (429, 1.0));
    let ids = |ids| json!({"prompt": vec![20; 8000], "n": 128, "max_tokens": 1, "return_token_ids": ids});
    assert_eq!([status(&ids(true)), status(&ids(false))], [429, 200]);
    assert_eq!(status(&json!({"prompt": "a", "max_tokens": 1000, "logprobs": 20})), 200);

    text(unread.remove(0));
    unread.push(server.send(COMPLETE, &[], &large.to_string()));
    assert_eq!([unread[1].status().as_u16(), status(&large)], [200, 429]);
    drop(unread);
    wait_until(|| status(&large) == 200);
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
