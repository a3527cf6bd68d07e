//! Seeded damage to valid requests. Whatever arrives is answered, or refused as the client's fault.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fastrand::Rng;
use prost::Message;
use russet_grpc::proto::{self, params, part, prompt};
use russet_tests::{models, pictures};
use serde_json::{Value, json};

use crate::server::{Server, options, with};

const ROUNDS: usize = 400;

/// Takes images and tools, and has a context so short that no request runs for long.
fn serve() -> Server {
    let folder = models::scratch_copy("idefics3");
    std::fs::copy(models::fixture("chat/templates/tools.jinja"), folder.path().join("chat_template.jinja")).unwrap();
    let shorten = |config: &mut Value| config["text_config"]["max_position_embeddings"] = 640.into();
    models::edit_json(&folder.path().join("config.json"), shorten);
    Server::start(options(folder.path().to_str().unwrap()))
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"a": {"type": "string", "pattern": "^b+$"}}, "required": ["a"]})
}

/// For each route, a request with most of the fields that it takes.
fn requests() -> Vec<(&'static str, Value)> {
    let png = STANDARD.encode(pictures::png(2, 2, 1));
    let url = format!("data:image/png;base64,{png}");
    let sampling = json!({
        "max_tokens": 3, "min_tokens": 1, "temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 1,
        "frequency_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {"5": 1}, "stop": ["x"], "stop_token_ids": [7],
        "cache_salt": "s",
    });
    let call = json!({"id": "c", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    let chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": url}}]},
            {"role": "assistant", "reasoning": "r", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "b"},
        ],
        "tools": [{"function": {"name": "f", "parameters": schema(), "strict": true}}], "tool_choice": "required",
        "chat_template_kwargs": {"enable_thinking": false}, "logprobs": true, "top_logprobs": 2, "stream": false,
    });
    let image = json!({"type": "image", "source": {"type": "base64", "data": png}});
    let messages = json!({
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}]},
        ],
        "tools": [{"name": "f", "input_schema": schema()}], "tool_choice": {"type": "any"}, "stream": true,
        "thinking": {"type": "disabled", "budget_tokens": 9},
    });
    let responses = json!({
        "instructions": "s", "stream": true, "metadata": {"a": "b"}, "reasoning": {"effort": "none"},
        "input": [
            {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": url}]},
        ],
        "tools": [{"type": "namespace", "name": "g", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": schema()}},
    });
    let completions = json!({
        "prompt": [[5, 6], [7]], "echo": true, "logprobs": 1, "prompt_logprobs": 1, "logprob_token_ids": [9],
        "stream": true, "stream_options": {"include_usage": true}, "grammar": "root ::= [a-z]+",
    });
    let generate = json!({
        "text": ["<image>a", "b"], "image_data": [url, null], "rid": "r", "return_logprob": [true, false], "stream": true,
        "logprob_start_len": 0, "token_ids_logprob": [3], "sampling_params": with(&sampling, json!({"regex": "a+"})),
    });
    vec![
        ("/v1/chat/completions", with(&chat, sampling.clone())),
        ("/v1/completions", with(&completions, sampling.clone())),
        ("/v1/messages", with(&messages, sampling.clone())),
        ("/v1/messages/count_tokens", messages),
        ("/v1/responses", with(&responses, sampling)),
        ("/generate", generate),
        (
            "/v1/score",
            json!({"query": "a", "items": ["b", ""], "label_token_ids": [[1], [2, 3]], "apply_softmax": true, "temperature": 2}),
        ),
        ("/tokenize", chat),
        ("/detokenize", json!({"tokens": [5, 200], "skip_special_tokens": true})),
    ]
}

/// Replaces, empties, repeats or wraps a random part of `value`.
fn damage(value: &mut Value, rng: &mut Rng) {
    let odd = json!([
        null, true, false, 0, 1, -1, 2, 396, u32::MAX, i64::MAX, i64::MIN, u64::MAX, 0.5, 1e-320, 1e308, -1e308,
        "", " ", "\0", "é🍎", "<image>", "<|im_end|>", "{", "{{ x }}", "(a*)*", [], [[]], [null], {}, {"$ref": "#"},
    ]);
    let children: Vec<_> = match value {
        Value::Array(list) => list.iter_mut().collect(),
        Value::Object(object) => object.values_mut().collect(),
        _ => Vec::new(),
    };
    match (rng.choice(children), rng.u8(..16)) {
        (Some(child), 0..8) if child.is_array() || child.is_object() => damage(child, rng),
        (Some(child), 0..12) => *child = rng.choice(odd.as_array().unwrap()).unwrap().clone(),
        (Some(child), 12) => *child = json!([child]),
        (Some(child), 13) => *child = json!([child, child]),
        (Some(child), _) => *child = Value::Null,
        (None, _) => {}
    }
}

/// Overwrites, drops or repeats a few of `bytes`.
fn garble(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..bytes.len());
    let span = at..bytes.len().min(at + rng.usize(1..9));
    match rng.u8(..6) {
        0 => drop(bytes.drain(span)),
        1 => drop(bytes.splice(at..at, bytes[span].to_vec())),
        2 => bytes[at] = rng.u8(..),
        3 => bytes[at] = bytes[rng.usize(..bytes.len())],
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

#[test]
fn damaged_http_requests_are_answered_or_refused_with_a_cause() {
    let (server, mut rng) = (serve(), Rng::with_seed(1));
    for (path, valid) in requests() {
        let mut answered = 0;
        for round in 0..=ROUNDS {
            let mut request = valid.clone();
            (0..round % 3).for_each(|_| damage(&mut request, &mut rng));
            let mut bytes = request.to_string().into_bytes();
            if round > 0 && round % 3 == 0 {
                garble(&mut bytes, &mut rng);
            }
            let mut reply = server.reply(path, &bytes);
            let (text, sent) = (reply.body_mut().read_to_string().unwrap(), String::from_utf8_lossy(&bytes));
            if reply.status() == 200 {
                assert!(!text.contains("server_error") && !text.contains("api_error"), "{path} {sent}: {text}");
                answered += 1;
                continue;
            }
            let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
            let message = error["message"].as_str().unwrap();
            let names_cause = message.contains('`') || message.starts_with("the request body");
            assert!(round > 0 && reply.status() == 400 && names_cause, "{path} {sent}: {} {text}", reply.status());
        }
        assert!(answered > ROUNDS / 20, "{path} answered only {answered}");
    }
}

#[test]
fn damaged_grpc_messages_are_answered_or_refused() {
    let (server, mut rng) = (serve(), Rng::with_seed(1));
    let image = proto::Image { source: Some(proto::image::Source::Data(pictures::png(2, 2, 1))) };
    let parts = [part::Kind::Text("a".into()), part::Kind::Image(image)].map(|kind| proto::Part { kind: Some(kind) });
    let chat = proto::Chat {
        messages: vec![proto::Message { role: "user".into(), parts: parts.into(), ..Default::default() }],
        tools: vec![proto::Tool { name: "f".into(), parameters: schema().to_string(), ..Default::default() }],
        chat_template_kwargs: r#"{"a": 1}"#.into(),
        ..Default::default()
    };
    let chat = proto::Prompt { kind: Some(prompt::Kind::Chat(chat)), images: Vec::new() };
    let params = proto::Params {
        max_tokens: Some(3),
        temperature: Some(0.5),
        top_p: Some(0.9),
        min_p: Some(0.1),
        repetition_penalty: Some(1.5),
        presence_penalty: Some(1.5),
        logit_bias: [(5, 1.5)].into(),
        stop: vec!["x".into()],
        logprobs: Some(2),
        logprob_token_ids: vec![9],
        constraint: Some(params::Constraint::Regex("a+".into())),
        ..Default::default()
    };
    let generate =
        |prompt| proto::GenerateRequest { prompts: vec![prompt], params: Some(params.clone()) }.encode_to_vec();
    let score = proto::ScoreRequest {
        query: Some("a".into()),
        items: vec!["b".into(), "c".into()],
        label_token_ids: vec![proto::TokenIds { ids: vec![1, 2] }],
        apply_softmax: true,
        temperature: Some(1.5),
        ..Default::default()
    };
    let tokenize = proto::TokenizeRequest { prompt: Some(chat.clone()), add_special_tokens: Some(true) };
    let detokenize = proto::DetokenizeRequest { tokens: vec![5, 200, 6, 7, 8, 9, 10], skip_special_tokens: true };
    fn decodes<M: Message + Default>(bytes: &[u8]) -> bool {
        M::decode(bytes).is_ok()
    }
    let methods = [
        ("Generate", generate("a".into()), decodes::<proto::GenerateRequest> as fn(&[u8]) -> bool),
        ("GenerateStream", generate(chat), decodes::<proto::GenerateRequest>),
        ("Score", score.encode_to_vec(), decodes::<proto::ScoreRequest>),
        ("Tokenize", tokenize.encode_to_vec(), decodes::<proto::TokenizeRequest>),
        ("Detokenize", detokenize.encode_to_vec(), decodes::<proto::DetokenizeRequest>),
    ];
    for (method, valid, decodes) in methods {
        let mut answered = 0;
        for round in 0..=ROUNDS {
            let mut bytes = valid.clone();
            (0..round.min(1 + round % 2)).for_each(|_| garble(&mut bytes, &mut rng));
            let frame = [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat();
            let mut reply = server.reply(&format!("/russet.v1.Inference/{method}"), &frame);
            reply.body_mut().read_to_vec().unwrap();
            // A refusal is in the headers: INVALID_ARGUMENT, or INTERNAL, which gRPC prescribes for what is no message.
            match reply.headers().get("grpc-status").map(|status| status.to_str().unwrap()) {
                None => answered += 1,
                Some(status) => {
                    let expected = if decodes(&bytes) { "3" } else { "13" };
                    assert!(round > 0 && status == expected, "{method} {bytes:?}: {:?}", reply.headers());
                }
            }
        }
        assert!(answered > ROUNDS / 50, "{method} answered only {answered}");
    }
    let counters = server.service.counters();
    assert!(counters.steps > 0 && counters.failed_steps == 0, "{counters:?}");
}
