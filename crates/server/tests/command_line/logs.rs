//! The log, and the lines and metrics of gRPC calls. `tests/operations` has those of HTTP.

use russet_grpc::proto::{GenerateRequest, Params};
use serde_json::{Value, json};

use crate::process::{Process, serve, text};

#[tokio::test]
async fn a_grpc_call_is_logged_under_the_id_in_its_metadata_and_counted() {
    let mut process = Process::start(&mut serve(&["--log-format=json"]));
    let mut client = russet_grpc::connect(process.url()).await.unwrap();
    let request = |n| {
        let params = Params { n: Some(n), max_tokens: Some(3), ignore_eos: true, ..Params::default() };
        GenerateRequest { prompts: vec![" lamp lamp".into()], params: Some(params) }
    };
    let mut logged = |metadata: &russet_grpc::tonic::metadata::MetadataMap| {
        let line = process.wait_for_log(metadata.get("x-request-id").unwrap().to_str().unwrap());
        let line: Value = serde_json::from_str(&line).unwrap();
        json!(["outcome", "status", "field", "prompt_tokens", "completion_tokens"].map(|key| &line[key]))
    };
    let finished = json!(["finished", 200, null, 2, 3]);
    assert_eq!(logged(client.generate(request(1)).await.unwrap().metadata()), finished);
    let mut stream = client.generate_stream(request(1)).await.unwrap();
    while stream.get_mut().message().await.unwrap().is_some() {}
    assert_eq!(logged(stream.metadata()), finished);
    let refusal = client.generate(request(1000)).await.unwrap_err();
    assert_eq!(logged(refusal.metadata()), json!(["refused", 400, "n", null, null]));

    let (_, metrics) = text(process.send("GET /metrics", &[], ""));
    let counts_both = |line: &str| line.starts_with("vllm:request_success_total") && line.ends_with(r#""length"} 2"#);
    assert!(metrics.lines().any(counts_both), "{metrics}");
}

#[test]
fn a_refused_grpc_call_is_logged_with_the_status_that_http_gives() {
    let mut process = Process::start(&mut serve(&["--api-key=key"]));
    let oversized = " ".repeat(russet_service::limits::request_bytes(false) + 1);
    for (method, key, body, status) in [
        ("Generate", "key", "\0\0\0\0\x02\x0a\x05", 400),
        ("Generate", "key", &oversized, 413),
        ("Generate", "other", "\0\0\0\0\0", 401),
        ("Unknown", "key", "\0\0\0\0\0", 404),
    ] {
        let headers = [("content-type", "application/grpc"), ("x-api-key", key)];
        process.send(&format!("POST /russet.v1.Inference/{method}"), &headers, body);
        let line = process.wait_for_log(" request ");
        assert!(line.contains("INFO") && line.contains(&format!(r#"status={status} outcome="refused""#)), "{line}");
    }
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_requests_nor_the_exit() {
    let process = Process::spawn_with_backlog(&mut serve(&["--log-level=debug"]), 0).listening();
    // More lines than the pipe and the server's own queue hold.
    let request = "GET /health HTTP/1.1\r\nHost: localhost\r\n";
    let requests = format!("{request}\r\n").repeat(99) + request + "Connection: close\r\n\r\n";
    for _ in 0..100 {
        assert_eq!(std::io::read_to_string(process.connect(&requests)).unwrap().matches("200 OK").count(), 100);
    }
    process.signal("TERM");
    process.assert_exits(0);
}
