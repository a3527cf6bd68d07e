//! Clients that leave, wait, or run out of time.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::sync::mpsc::{Sender, channel};

use russet_config::Options;
use russet_tests::models::{REAL, TINY};
use serde_json::{Value, json};

use crate::server::{ENDLESS_CHOICES, ENDLESS_TOKENS, Server, options, with};

const COMPLETIONS: &str = "/v1/completions";

fn endless() -> Value {
    json!({"prompt": "a", "n": ENDLESS_CHOICES, "max_tokens": ENDLESS_TOKENS, "ignore_eos": true})
}

fn one_at_a_time() -> Options {
    Options { max_num_seqs: NonZeroUsize::MIN, ..options(TINY) }
}

/// Sends a request to a new server, reads nothing, and waits until the work has begun. Dropping the result is leaving.
fn occupy(server: &Server, body: &Value) -> TcpStream {
    let (mut connection, body) = (TcpStream::connect(server.address).unwrap(), body.to_string());
    let head = format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}", server.address, body.len());
    connection.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    server.wait_until(|counters| counters.generated_tokens > 0);
    connection
}

#[test]
fn a_client_that_leaves_cancels_its_work() {
    for stream in [false, true] {
        let server = Server::start(one_at_a_time());
        drop(occupy(&server, &with(&endless(), json!({"stream": stream}))));
        server.assert_cancelled();
    }
}

#[test]
fn a_client_that_leaves_the_queue_frees_its_place() {
    let server = Server::start(Options { max_queued_seqs: NonZeroUsize::new(256).unwrap(), ..one_at_a_time() });
    let running = occupy(&server, &endless());
    let queued = server.stream(COMPLETIONS, &endless());
    server.wait_until(|counters| counters.waiting > ENDLESS_CHOICES as usize);
    let (status, reply) = server.send(COMPLETIONS, endless().to_string());
    assert_eq!((status, &reply["error"]["retryable"]), (429, &json!(true)), "{reply}");
    drop(queued);
    server.wait_until(|counters| counters.waiting < ENDLESS_CHOICES as usize);
    drop((server.stream(COMPLETIONS, &endless()), running));
    server.assert_cancelled();
}

#[test]
fn a_retry_reuses_the_chunks_that_an_abandoned_prefill_finished() {
    let server = Server::start(Options { prefill_step_size: NonZeroUsize::new(64), ..options(TINY) });
    let body = json!({"prompt": " lamp".repeat(7000), "max_tokens": 1, "return_progress": true});
    let far_enough = |chunk: Value| chunk["prompt_progress"]["processed"].as_u64() >= Some(512);
    assert!(server.stream(COMPLETIONS, &body).any(far_enough));
    server.assert_cancelled();
    let usage = &server.post(COMPLETIONS, &body)["usage"];
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(512), "{usage}");
}

/// A server whose clock jumps to the next timer whenever it is idle, so that any wait is a long one. The clock stands
/// still, as it must while a request arrives, for as long as the result of the function is kept.
fn hasty() -> (Server, impl Fn() -> Sender<()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let handle = runtime.handle().clone();
    let stop_clock = move || {
        let (stopped, resumed) = channel();
        handle.spawn_blocking(move || resumed.recv());
        stopped
    };
    (Server::start_on(runtime, one_at_a_time()), stop_clock)
}

#[test]
fn a_body_that_stalls_is_given_up() {
    let (server, _) = hasty();
    let (mut connection, mut reply) = (TcpStream::connect(server.address).unwrap(), String::new());
    let request = format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: {}\r\nContent-Length: 99\r\n\r\n{{", server.address);
    connection.write_all(request.as_bytes()).unwrap();
    connection.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("body_too_slow"), "{reply}");
}

#[test]
fn a_silent_stream_gets_real_events_that_add_nothing() {
    let (server, stop_clock) = hasty();
    let path = "/v1/chat/completions";
    let body = json!({"messages": [{"role": "user", "content": " lamp".repeat(500)}], "max_tokens": 9, "seed": 1});
    let stopped = stop_clock();
    let ahead = occupy(&server, &endless());
    let mut deltas = server.stream(path, &body).map(|chunk| chunk["choices"][0]["delta"].clone());
    drop(stopped);
    assert_eq!(deltas.next(), Some(json!({"role": "assistant", "content": ""})));
    assert_eq!(deltas.next(), Some(json!({"content": ""})));
    drop(ahead);
    let text: String = deltas.map(|delta| delta["content"].as_str().unwrap().to_owned()).collect();
    let _stopped = stop_clock();
    assert_eq!(server.post(path, &body)["choices"][0]["message"]["content"], text);
}

#[test]
fn a_silent_stream_of_blocks_gets_real_events_too() {
    let (server, stop_clock) = hasty();
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "instructions": "Be brief."});
    let stopped = stop_clock();
    let _ahead = occupy(&server, &endless());
    let streams = ["/v1/messages", "/v1/responses"].map(|path| server.named_stream(path, &body));
    drop(stopped);
    let [messages, responses] = streams.map(|events| events.take(3).collect::<Vec<_>>());
    let at = |events: &[Value], pointer| Value::from_iter(events.iter().map(|event| event.pointer(pointer).cloned()));
    assert_eq!(at(&messages, "/type"), json!(["message_start", "ping", "ping"]));
    assert_eq!(at(&responses, "/type"), json!(["response.created", "response.in_progress", "response.in_progress"]));
    assert_eq!(at(&responses, "/response/instructions"), json!(["Be brief.", null, null]));
}

#[test]
fn a_stream_of_blocks_ends_with_its_apis_own_error() {
    // The real model needs minutes to fill its context.
    let server = Server::start(Options { timeout: Some(1.0), ..options(REAL) });
    let turns = json!([{"role": "user", "content": "Hi"}]);
    let body = json!({"messages": turns, "input": turns, "ignore_eos": true});
    let last = server.named_stream("/v1/messages", &body).last().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "timeout_error"]);
    let last = server.named_stream("/v1/responses", &body).last().unwrap();
    assert_eq!([&last["type"], &last["response"]["error"]["code"]], ["response.failed", "server_error"]);
    assert_eq!(server.send("/v1/responses", body.to_string()).0, 504);
}

#[test]
fn the_time_limit_is_an_error_streamed_or_not() {
    let server = Server::start(Options { timeout: Some(0.3), ..one_at_a_time() });
    let (status, reply) = server.send(COMPLETIONS, endless().to_string());
    assert_eq!((status, &reply["error"]["code"]), (504, &json!("timeout")));
    assert_eq!(server.stream(COMPLETIONS, &endless()).last().unwrap()["error"]["code"], "timeout");
    server.assert_cancelled();
}
