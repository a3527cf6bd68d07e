//! The gRPC service, on the port that also serves HTTP.

use std::num::NonZeroUsize;

use russet_config::Options;
use russet_grpc::proto::generate_event::Kind;
use russet_grpc::proto::*;
use russet_grpc::tonic::transport::Channel;
use russet_grpc::tonic::{Code, Request, Status};
use russet_service::limits;
use russet_tests::models::TINY;
use russet_tests::reference::Reference;
use serde_json::json;

use crate::server::{ENDLESS_CHOICES, ENDLESS_TOKENS, Server, options};

fn request(prompt: impl Into<Prompt>, params: Params) -> GenerateRequest {
    GenerateRequest { prompts: vec![prompt.into()], params: Some(params) }
}

fn chat(role: &str, content: &str) -> Chat {
    Chat {
        messages: vec![Message { role: role.into(), content: content.into(), ..Message::default() }],
        ..Chat::default()
    }
}

fn endless() -> GenerateRequest {
    let (n, max_tokens) = (Some(ENDLESS_CHOICES), Some(ENDLESS_TOKENS));
    request("a", Params { n, max_tokens, ignore_eos: true, ..Params::default() })
}

async fn channel(server: &Server) -> Channel {
    Channel::from_shared(server.url("")).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn a_joined_stream_equals_the_unary_reply_and_the_http_one() {
    let server = Server::start(Options {
        prefill_step_size: NonZeroUsize::new(16),
        disable_prefix_cache: true,
        ..options(TINY)
    });
    let mut client = server.grpc().await;
    let params =
        Params { n: Some(2), max_tokens: Some(20), seed: Some(4), logprobs: Some(1), echo: true, ..Params::default() };
    let prompts = vec![chat("user", "Hello there").into(), "a lamp".into(), vec![7, 8].into()];
    let whole = client.generate(GenerateRequest { prompts: prompts.clone(), params: Some(params.clone()) }).await;
    let whole = whole.unwrap().into_inner();

    let params = Some(Params { return_progress: true, ..params });
    let mut events = client.generate_stream(GenerateRequest { prompts, params }).await.unwrap().into_inner();
    let (mut choices, mut progress) = (vec![Choice::default(); 6], Vec::new());
    while let Some(event) = events.message().await.unwrap() {
        let choice = &mut choices[event.choice as usize];
        match event.kind.unwrap() {
            Kind::Progress(step) => progress.extend((event.choice == 0).then_some(step.processed)),
            Kind::Prompt(prompt) => choice.prompt = Some(prompt),
            Kind::Delta(delta) => {
                let output = choice.output.get_or_insert_default();
                output.text += &delta.text;
                output.tokens.extend(delta.tokens);
            }
            Kind::Finish(finish) => choice.finish = Some(finish),
            other => panic!("a plain reply has no {other:?}"),
        }
    }
    assert_eq!(choices, whole.choices);

    let body = json!({"messages": [{"role": "user", "content": "Hello there"}], "n": 2, "max_tokens": 20, "seed": 4});
    let http = server.post("/v1/chat/completions", &body);
    assert_eq!(http["choices"][1]["message"]["content"], choices[1].output.as_ref().unwrap().text);
    assert!(progress.len() > 2 && progress.is_sorted());
    assert_eq!(http["usage"]["prompt_tokens"], *progress.last().unwrap());
}

#[tokio::test]
async fn tokenizing_and_model_information() {
    let server = Server::tiny();
    let mut client = server.grpc().await;
    let passage = Reference::of(TINY).passages.remove(0);
    let call = TokenizeRequest { prompt: Some(passage.text.clone().into()), add_special_tokens: None };
    let tokens = client.tokenize(call).await.unwrap().into_inner().tokens;
    assert_eq!(tokens, passage.tokens);
    let text = client.detokenize(DetokenizeRequest { tokens, skip_special_tokens: false }).await.unwrap();
    assert_eq!(text.into_inner().text, passage.text);

    let info = client.get_model_info(GetModelInfoRequest {}).await.unwrap().into_inner();
    let Capabilities { context_length, vocab_size, chat, .. } = info.capabilities.unwrap();
    assert_eq!((&*info.name, context_length, vocab_size, chat), ("served", 8192, 397, true));
}

#[tokio::test]
async fn refusals_name_the_field() {
    let server = Server::tiny();
    let mut client = server.grpc().await;
    let plain = Params::default;
    for (call, field) in [
        (GenerateRequest::default(), "`prompts`"),
        (request(Prompt::default(), plain()), "`prompts`"),
        (request(" lamp".repeat(9000), plain()), "`prompts`"),
        // Past the 4 MB at which tonic would refuse the message unread.
        (request(vec![300; 3 << 20], plain()), "`prompts`"),
        (request(chat("wizard", "a"), plain()), "`messages`"),
        (request(Chat { chat_template_kwargs: "[]".into(), ..chat("user", "a") }, plain()), "`chat_template_kwargs`"),
        (request("a", Params { temperature: Some(f64::NAN), ..plain() }), "`temperature`"),
        (request("a", Params { return_progress: true, ..plain() }), "`return_progress`"),
    ] {
        let status = client.generate(call).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(field), "{field}: {status}");
    }
    assert_eq!(server.service.counters().steps, 0);
}

#[tokio::test]
async fn messages_that_would_decode_to_too_much_are_refused() {
    let server = Server::tiny();
    let mut client = server.grpc().await;
    let plain = Params::default;
    let parts = vec![Part::default(); limits::VALUES];
    let crowded = Chat { messages: vec![Message { parts, ..Message::default() }], ..Chat::default() };
    let kwargs = format!(r#"{{"a": [{}0]}}"#, "0,".repeat(limits::VALUES));
    let nested = Some(params::Constraint::JsonSchema("[".repeat(limits::NESTING + 1)));
    for (call, problem) in [
        (request(crowded, plain()), "`prompts` takes the request past its limit"),
        (request("a", Params { stop: vec![String::new(); limits::VALUES], ..plain() }), "`params` takes the request"),
        (request(vec![0; 2 * limits::TOKENS + 1], plain()), "`prompts` has more token ids than the limit"),
        (request(Chat { chat_template_kwargs: kwargs, ..chat("user", "a") }, plain()), "`chat_template_kwargs` takes"),
        (request("a", Params { constraint: nested, ..plain() }), "`json_schema` nests"),
    ] {
        let status = client.generate(call).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().starts_with(problem), "{status}");
    }
    let oversized = request("a".repeat(limits::request_bytes(false)), plain());
    assert_eq!(client.generate(oversized).await.unwrap_err().code(), Code::OutOfRange);
}

#[test]
fn broken_messages_get_the_codes_that_grpc_prescribes() {
    let server = Server::tiny();
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    for (method, body, code) in [
        ("Generate", &b""[..], Code::Internal),
        ("Generate", b"\0\0\0\0\x02\x0a", Code::Internal),
        ("Generate", b"\0\0\0\0\0\0\0\0\0\0", Code::Internal),
        // A chat that reaches past the end of its prompt.
        ("Generate", b"\0\0\0\0\x06\x0a\x02\x1a\x02\x0a\0", Code::Internal),
        ("Generate", b"\x01\0\0\0\0", Code::Unimplemented),
        ("Unknown", b"\0\0\0\0\0", Code::Unimplemented),
        // Only a field from a later version, which is skipped.
        ("Generate", b"\0\0\0\0\x02\x78\x01", Code::InvalidArgument),
    ] {
        let call = agent.post(server.url(&format!("/russet.v1.Inference/{method}"))).content_type("application/grpc");
        let status = Status::from_header_map(call.send(body).unwrap().headers()).unwrap();
        assert_eq!(status.code(), code, "{body:?}: {status}");
    }
}

#[tokio::test]
async fn a_full_queue_says_when_to_retry() {
    let (max_num_seqs, max_queued_seqs) = (NonZeroUsize::MIN, NonZeroUsize::new(ENDLESS_CHOICES as usize).unwrap());
    let server = Server::start(Options { max_num_seqs, max_queued_seqs, ..options(TINY) });
    let mut client = server.grpc().await;
    let _filling = client.generate_stream(endless()).await.unwrap();
    let status = client.generate(endless()).await.unwrap_err();
    let hint = |name| status.metadata().get(name).unwrap().to_str().unwrap().parse::<u64>().unwrap();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(hint("retry-after") >= 1 && hint("grpc-retry-pushback-ms") == 1000 * hint("retry-after"));
}

#[tokio::test]
async fn only_calls_with_the_same_salt_share_a_prefix() {
    let server = Server::tiny();
    let mut client = server.grpc().await;
    let (generated, scored) = (vec![7; 200], vec![8; 200]);
    for (salt, hits) in [(None, false), (Some("a"), false), (Some("b"), false), (Some("a"), true)] {
        let cache_salt = salt.map(String::from);
        let params = Params { max_tokens: Some(1), cache_salt: cache_salt.clone(), ..Params::default() };
        let generation = client.generate(request(generated.clone(), params)).await.unwrap().into_inner();
        let (items, label_token_ids) = (vec![scored.clone().into()], vec![TokenIds { ids: vec![1] }]);
        let call = ScoreRequest { items, label_token_ids, cache_salt, ..ScoreRequest::default() };
        let scores = client.score(call).await.unwrap().into_inner();
        assert_eq!(
            [generation.usage, scores.usage].map(|usage| usage.unwrap().cached_tokens > 0),
            [hits; 2],
            "{salt:?}"
        );
    }
}

// The client needs a thread of its own to send its cancellation while the test waits.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn cancelling_a_call_reaches_the_engine() {
    let server = Server::tiny();
    let mut client = server.grpc().await;
    let mut events = client.generate_stream(endless()).await.unwrap().into_inner();
    events.message().await.unwrap();
    drop(events);
    server.assert_cancelled();

    let mut caller = client.clone();
    let call = tokio::spawn(async move { caller.generate(endless()).await });
    server.wait_until(|counters| counters.running > 0);
    call.abort();
    server.assert_cancelled();
}

#[tokio::test]
async fn a_deadline_ends_a_stream_that_has_begun() {
    let server = Server::tiny();
    let mut call = Request::new(endless());
    call.set_timeout(std::time::Duration::from_secs(2));
    let mut events = server.grpc().await.generate_stream(call).await.unwrap().into_inner();
    let status = loop {
        match events.message().await {
            Ok(event) => assert!(event.is_some(), "the stream should not complete"),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::DeadlineExceeded);
    server.assert_cancelled();
}

#[tokio::test]
async fn health_is_served() {
    use tonic_health::pb::health_check_response::ServingStatus;
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let server = Server::tiny();
    let mut client = HealthClient::new(channel(&server).await);
    for service in ["", "russet.v1.Inference"] {
        let reply = client.check(HealthCheckRequest { service: service.into() }).await.unwrap();
        assert_eq!(reply.into_inner().status(), ServingStatus::Serving);
    }
    let unknown = || HealthCheckRequest { service: "other".into() };
    assert_eq!(client.check(unknown()).await.unwrap_err().code(), Code::NotFound);
    let mut watch = client.watch(unknown()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);
}

macro_rules! reflection_test {
    ($name:ident, $version:ident) => {
        #[tokio::test]
        async fn $name() {
            use tonic_reflection::pb::$version::server_reflection_client::ServerReflectionClient;
            use tonic_reflection::pb::$version::server_reflection_request::MessageRequest;
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_response::MessageResponse,
            };

            let server = Server::tiny();
            let message_request = Some(MessageRequest::FileContainingSymbol("russet.v1.Inference".into()));
            let requests =
                futures_util::stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
            let mut client = ServerReflectionClient::new(channel(&server).await);
            let reply = client.server_reflection_info(requests).await.unwrap().into_inner().message().await.unwrap();
            let Some(MessageResponse::FileDescriptorResponse(files)) = reply.unwrap().message_response else {
                panic!("expected a descriptor")
            };
            assert!(String::from_utf8_lossy(&files.file_descriptor_proto[0]).contains("GenerateStream"));
        }
    };
}

reflection_test!(reflection_v1_describes_the_service, v1);
reflection_test!(reflection_v1alpha_describes_the_service, v1alpha);
