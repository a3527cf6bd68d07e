//! Clients that stop reading. Each fills the only slot and the whole queue, with more to say than any buffer holds.

use std::num::NonZeroUsize;

use russet_config::Options;
use russet_grpc::proto::generate_event::Kind;
use russet_grpc::proto::{GenerateRequest, Params};
use russet_tests::models::TINY;
use serde_json::{Value, json};

use crate::server::{Server, options, with};

const COMPLETIONS: &str = "/v1/completions";
const TOKENS: u32 = 4000;
const ALTERNATIVES: u32 = 128;

fn narrow_server() -> Server {
    Server::start(Options { max_num_seqs: NonZeroUsize::MIN, max_queued_seqs: NonZeroUsize::MIN, ..options(TINY) })
}

fn long() -> Value {
    json!({"prompt": "a", "n": 2, "max_tokens": TOKENS, "ignore_eos": true, "seed": 1})
}

/// Waits until the engine has set the reader aside, and then asks for the same texts, which takes all that it held.
fn texts_of_another_client(server: &Server) -> [String; 2] {
    server.wait_until(|counters| counters.paused > 0 && counters.running == 0);
    let paused = server.service.counters();
    assert_eq!((paused.waiting, paused.running_bytes), (0, 0));
    let reply = server.post(COMPLETIONS, &long());
    let generated = server.service.counters().generated_tokens - paused.generated_tokens;
    // The system may have found room for a little more of the unread reply.
    assert!(generated < u64::from(2 * TOKENS + TOKENS / 2) && server.service.counters().paused > 0, "{generated}");
    [0, 1].map(|choice| reply["choices"][choice]["text"].as_str().unwrap().into())
}

#[test]
fn an_http_client_that_stops_reading_holds_nothing_and_loses_nothing() {
    let server = narrow_server();
    let unread = server.stream(COMPLETIONS, &with(&long(), json!({"logprobs": ALTERNATIVES})));
    let (expected, mut texts) = (texts_of_another_client(&server), <[String; 2]>::default());
    for chunk in unread {
        let choice = &chunk["choices"][0];
        texts[choice["index"].as_u64().unwrap() as usize] += choice["text"].as_str().unwrap();
    }
    assert_eq!(texts, expected);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn so_does_a_grpc_client() {
    let server = narrow_server();
    let (n, max_tokens, logprobs) = (Some(2), Some(TOKENS), Some(ALTERNATIVES));
    let params = Params { n, max_tokens, logprobs, ignore_eos: true, seed: Some(1), ..Params::default() };
    let request = GenerateRequest { prompts: vec!["a".into()], params: Some(params) };
    let mut unread = server.grpc().await.generate_stream(request).await.unwrap().into_inner();
    let (expected, mut texts) = (texts_of_another_client(&server), <[String; 2]>::default());
    while let Some(event) = unread.message().await.unwrap() {
        if let Some(Kind::Delta(delta)) = event.kind {
            texts[event.choice as usize] += &delta.text;
        }
    }
    assert_eq!(texts, expected);
}

#[test]
fn a_client_that_leaves_while_it_is_paused_is_forgotten() {
    let server = narrow_server();
    let unread = server.stream(COMPLETIONS, &with(&long(), json!({"logprobs": ALTERNATIVES})));
    server.wait_until(|counters| counters.paused > 0);
    drop(unread);
    server.wait_until(|counters| counters.paused + counters.running + counters.waiting == 0);
    server.post(COMPLETIONS, &with(&long(), json!({"max_tokens": 1})));
}
