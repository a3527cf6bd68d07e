//! Steps that fail and engines that stop, as clients see them.

use std::num::NonZeroUsize;

use russet_config::Options;
use russet_grpc::proto::{GenerateRequest, Params};
use russet_grpc::tonic::Code;
use russet_grpc::tonic::transport::Channel;
use russet_tests::faults::{Fault, Faults, INJECTED};
use russet_tests::models::TINY;
use serde_json::{Value, json};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::server::{ENDLESS_CHOICES, ENDLESS_TOKENS, Server, options, with};

const COMPLETIONS: &str = "/v1/completions";

fn one_at_a_time() -> (Server, Faults) {
    let faults = Faults::default();
    (Server::with_faults(&faults, Options { max_num_seqs: NonZeroUsize::MIN, ..options(TINY) }), faults)
}

fn short() -> Value {
    json!({"prompt": "a lamp", "max_tokens": 5, "seed": 1})
}

fn short_call() -> GenerateRequest {
    let params = Params { max_tokens: Some(5), seed: Some(1), ..Params::default() };
    GenerateRequest { prompts: vec!["a lamp".into()], params: Some(params) }
}

#[track_caller]
fn assert_injected(error: &Value) {
    assert!(error["message"].as_str().is_some_and(|message| message.contains(INJECTED)), "{error}");
}

#[test]
fn a_failed_step_is_each_apis_own_error_and_the_next_request_works() {
    let (server, faults) = one_at_a_time();
    let turns = json!([{"role": "user", "content": "Hi"}]);
    let cases = [
        (COMPLETIONS, short()),
        ("/v1/chat/completions", json!({"messages": turns, "max_tokens": 5})),
        ("/v1/messages", json!({"messages": turns, "max_tokens": 5})),
        ("/v1/responses", json!({"input": turns, "max_output_tokens": 5})),
        ("/generate", json!({"text": "a lamp", "sampling_params": {"max_new_tokens": 5}})),
        ("/v1/score", json!({"query": "a", "items": [" lamp"], "label_token_ids": [70]})),
    ];
    let expected = server.post(COMPLETIONS, &short());
    for fault in Fault::ALL {
        for (path, body) in &cases {
            faults.fail_next(fault);
            let (status, reply) = server.send(path, body.to_string());
            assert_eq!(status, 500, "{path}: {reply}");
            assert_injected(&reply["error"]);
            server.post(path, body);
        }
        for (path, body) in &cases[..5] {
            faults.fail_next(fault);
            assert_injected(&match *path {
                "/v1/messages" => server.named_stream(path, body).last().unwrap()["error"].take(),
                "/v1/responses" => server.named_stream(path, body).last().unwrap()["response"]["error"].take(),
                _ => server.stream(path, body).last().unwrap()["error"].take(),
            });
            assert_eq!(server.post(COMPLETIONS, &short())["choices"], expected["choices"]);
        }
        assert_eq!(server.get("/health").0, 200);
    }
}

#[tokio::test]
async fn over_grpc_it_is_internal() {
    let (server, faults) = one_at_a_time();
    let mut client = server.grpc().await;
    let expected = client.generate(short_call()).await.unwrap().into_inner().choices.remove(0).output;
    for fault in Fault::ALL {
        for is_streamed in [false, true] {
            faults.fail_next(fault);
            let status = match is_streamed {
                false => client.generate(short_call()).await.unwrap_err(),
                true => client.generate_stream(short_call()).await.unwrap().into_inner().message().await.unwrap_err(),
            };
            assert!(status.code() == Code::Internal && status.message().contains(INJECTED), "{status}");
            assert_eq!(client.generate(short_call()).await.unwrap().into_inner().choices[0].output, expected);
        }
    }
}

#[test]
fn a_stream_that_fails_midway_takes_no_waiting_request_with_it() {
    let (server, faults) = one_at_a_time();
    let expected = server.post(COMPLETIONS, &short());
    let endless = with(&short(), json!({"n": ENDLESS_CHOICES, "max_tokens": ENDLESS_TOKENS, "ignore_eos": true}));
    let mut running = server.stream(COMPLETIONS, &endless);
    assert!(running.next().unwrap()["choices"].is_array());
    std::thread::scope(|scope| {
        let last = scope.spawn(|| running.last().unwrap());
        let waiting = server.stream(COMPLETIONS, &short());
        faults.fail_next(Fault::SubmitPanic);
        assert_injected(&last.join().unwrap()["error"]);
        let text: String = waiting.map(|chunk| chunk["choices"][0]["text"].as_str().unwrap().to_owned()).collect();
        assert_eq!(expected["choices"][0]["text"], text);
    });
}

#[tokio::test]
async fn a_backend_that_fails_every_step_or_an_engine_that_dies_is_not_healthy() {
    for is_killed in [false, true] {
        let (server, faults) = one_at_a_time();
        let mut health = HealthClient::new(Channel::from_shared(server.url("")).unwrap().connect().await.unwrap());
        let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

        if is_killed {
            faults.kill();
        } else {
            faults.fail_always(Fault::CollectError);
        }
        assert_eq!(server.send(COMPLETIONS, short().to_string()).0, if is_killed { 503 } else { 500 });
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
        assert!(server.service.health().is_err());
    }
}
