//! The log lines and metrics of gRPC calls. `tests/operations` has those of HTTP.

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
