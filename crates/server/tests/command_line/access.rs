//! Keys, origins and hosts, and what the log gives away.

use std::io::{BufRead, BufReader};

use russet_grpc::proto::{GenerateRequest, GetModelInfoRequest, Params};
use russet_grpc::tonic::{Code, Request};
use serde_json::json;
use tonic_health::pb::HealthCheckRequest;

use crate::process::{Process, json, serve, text};
use crate::{assert_fails, russet};

const KEY: &str = "sk-russet-7731";
const COMPLETE: &str = "POST /v1/completions";
const PROMPT: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

#[test]
fn every_http_route_but_the_open_ones_needs_the_key() {
    let server = Process::start(serve(&[]).env("RUSSET_API_KEY", KEY));
    let (bearer, lower_case, longer) = (format!("Bearer {KEY}"), format!("bearer  {KEY}"), format!("Bearer {KEY}1"));
    for (headers, status) in [
        (&[("authorization", &*bearer)][..], 200),
        (&[("authorization", &lower_case)], 200),
        (&[("authorization", "Bearer placeholder"), ("x-api-key", KEY)], 200),
        (&[("authorization", &longer)], 401),
        (&[("authorization", KEY)], 401),
        (&[("x-api-key", &KEY[..9])], 401),
        (&[("x-api-key", "")], 401),
    ] {
        assert_eq!(server.send(COMPLETE, headers, PROMPT).status(), status, "{headers:?}");
    }

    let (_, description) = json(server.send("GET /openapi.json", &[], ""));
    let described = description["paths"].as_object().unwrap().keys().map(|path| path.replace(['{', '*', '}'], ""));
    for path in described.chain(["/", "/unknown", "/health/../v1/models"].map(String::from)) {
        let is_open = ["/", "/health", "/metrics", "/openapi.json"].contains(&path.as_str());
        assert_eq!(server.send(&format!("GET {path}"), &[], "").status(), if is_open { 200 } else { 401 }, "{path}");
    }

    // A client that reads nothing until it has sent everything gets its answer too.
    let reply = server.send(COMPLETE, &[], &" ".repeat(16 << 20));
    assert_eq!(reply.headers()["www-authenticate"], "Bearer");
    assert_eq!(json(reply).1["error"]["code"], "invalid_api_key");
    let (status, reply) = json(server.send("POST /v1/messages", &[], "{}"));
    assert_eq!(json!([status, reply["type"], reply["error"]["type"]]), json!([401, "error", "authentication_error"]));

    let bodiless = server.connect("POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n");
    assert_eq!(BufReader::new(bodiless).lines().next().unwrap().unwrap(), "HTTP/1.1 401 Unauthorized");
}

#[tokio::test]
async fn grpc_needs_the_key_except_for_health() {
    let server = Process::start(&mut serve(&["--api-key", KEY]));
    for (key, refusal) in
        [(None, Some(Code::Unauthenticated)), (Some("a"), Some(Code::Unauthenticated)), (Some(KEY), None)]
    {
        let mut client = russet_grpc::connect_with_key(server.url(), key).await.unwrap();
        assert_eq!(client.get_model_info(GetModelInfoRequest {}).await.err().map(|status| status.code()), refusal);
    }
    let mut client = russet_grpc::connect(server.url()).await.unwrap();
    let mut call = Request::new(GetModelInfoRequest {});
    call.metadata_mut().insert("x-api-key", KEY.parse().unwrap());
    client.get_model_info(call).await.unwrap();
    server.health().await.check(HealthCheckRequest::default()).await.unwrap();

    let mut call = Request::new(GetModelInfoRequest {});
    call.metadata_mut().insert("origin", "https://a.test".parse().unwrap());
    assert_eq!(client.get_model_info(call).await.unwrap_err().code(), Code::PermissionDenied);
}

#[test]
fn bench_sends_the_key() {
    let server = Process::start(&mut serve(&["--api-key", KEY]));
    let bench = |flags: &[&str]| russet(&[&["bench", "--url", &server.url(), "--workload=single"], flags].concat());
    assert_fails(&mut bench(&[]), 1, "API key");
    for command in [&mut bench(&["--api-key", KEY]), bench(&["--grpc"]).env("RUSSET_API_KEY", KEY)] {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn by_default_only_the_servers_own_page_may_use_it() {
    let server = Process::start(&mut serve(&[]));
    assert_eq!(server.send(COMPLETE, &[("origin", &server.url())], PROMPT).status(), 200);
    for origin in ["https://a.test", "http://127.0.0.1:1", "null"] {
        let reply = server.send(COMPLETE, &[("origin", origin), ("content-type", "text/plain")], PROMPT);
        assert!(!reply.headers().contains_key("access-control-allow-origin"));
        let (status, reply) = text(reply);
        assert!(status == 403 && reply.contains("--allowed-origins"), "{origin}: {reply}");
        let asking = [("origin", origin), ("access-control-request-method", "POST")];
        assert_eq!(server.send("OPTIONS /v1/completions", &asking, "").status(), 403);
    }
    let rebound = [("host", "a.test:8000"), ("origin", "http://a.test:8000")];
    assert_eq!(server.send(COMPLETE, &rebound, PROMPT).status(), 403);
    for route in ["GET /", "GET /v1/models", "GET /metrics"] {
        let (status, reply) = text(server.send(route, &rebound[..1], ""));
        assert!(status == 403 && reply.contains("--allowed-origins http://a.test:8000"), "{route}: {reply}");
    }
}

#[test]
fn an_allowed_page_may_ask_first_and_read_every_reply() {
    let server = Process::start(&mut serve(&["--api-key", KEY, "--allowed-origins", "https://a.test/"]));
    let origin = ("origin", "https://a.test");
    let wishes = [origin, ("access-control-request-method", "POST"), ("access-control-request-headers", "x-api-key")];
    let permission = server.send("OPTIONS /v1/completions", &wishes, "");
    assert_eq!(permission.headers()["access-control-allow-headers"], "x-api-key");
    let (refusal, answer) = ([origin], [origin, ("x-api-key", KEY)]);
    let [refusal, answer] = [&refusal[..], &answer].map(|headers| server.send(COMPLETE, headers, PROMPT));
    for (reply, status) in [(permission, 204), (refusal, 401), (answer, 200)] {
        assert_eq!(reply.status(), status);
        assert_eq!([&reply.headers()["access-control-allow-origin"], &reply.headers()["vary"]], [origin.1, "origin"]);
    }
    assert_eq!(server.send(COMPLETE, &[("origin", "https://b.test"), ("x-api-key", KEY)], PROMPT).status(), 403);
}

#[tokio::test]
async fn prompts_and_keys_stay_out_of_the_log_at_every_level() {
    const PRIVATE: &str = "zanzibar";
    let server = Process::start(&mut serve(&["--api-key", KEY, "--log-level=trace"]));
    let turns = json!([{"role": "user", "content": PRIVATE}]);
    for (path, field, prompt) in [
        ("v1/completions", "prompt", json!(PRIVATE)),
        ("v1/chat/completions", "messages", turns.clone()),
        ("v1/messages", "messages", turns.clone()),
        ("v1/responses", "input", turns),
        ("generate", "text", json!(PRIVATE)),
    ] {
        let route = format!("POST /{path}?key={KEY}");
        let usual =
            json!({field: prompt, "max_tokens": 2, "max_output_tokens": 2, "cache_salt": PRIVATE, "user": PRIVATE});
        for (field, value) in [
            ("stream", json!(true)),
            ("temperature", json!(PRIVATE)),
            ("tools", json!([{"type": PRIVATE}])),
            ("messages", json!([{"role": PRIVATE, "content": PRIVATE}])),
            ("structured_outputs", json!({"regex": format!("({PRIVATE}")})),
        ] {
            let mut body = usual.clone();
            body[field] = value;
            assert_ne!(text(server.send(&route, &[("x-api-key", KEY)], &body.to_string())).0, 401);
        }
        assert_eq!(server.send(&route, &[("x-api-key", PRIVATE)], &usual.to_string()).status(), 401);
        let (status, reply) = text(server.send(&route, &[("x-api-key", KEY)], &usual.to_string()));
        assert_eq!(status, 200, "{path}: {reply}");
    }
    for key in [KEY, PRIVATE] {
        let mut client = russet_grpc::connect_with_key(server.url(), Some(key)).await.unwrap();
        let params = Some(Params { max_tokens: Some(2), ..Params::default() });
        assert_eq!(
            client.generate(GenerateRequest { prompts: vec![PRIVATE.into()], params }).await.is_ok(),
            key == KEY
        );
    }
    server.signal("TERM");
    let log = server.assert_exits(0);
    assert!(log.contains("/v1/completions") && log.contains("Generate"), "requests should be logged: {log}");
    assert!(!log.contains(PRIVATE) && !log.contains(KEY), "{log}");

    let help = russet(&["serve", "--help"]).env("RUSSET_API_KEY", KEY).output().unwrap().stdout;
    assert!(String::from_utf8(help).is_ok_and(|help| help.contains("--api-key") && !help.contains(KEY)));
}
