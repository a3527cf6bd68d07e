//! Whatever is wrong with a request, the answer has OpenAI's shape and names the cause.

use std::io::Read;

use russet_service::limits;
use serde_json::{Value, json};

use crate::server::{Server, with};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn user(content: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": content.into()}]})
}

#[test]
fn a_bad_or_unimplemented_field_is_refused_by_name_before_any_work() {
    let server = Server::tiny();
    let bad = json!({
        "temperature": ["hot", -1], "top_p": [1.5], "top_k": [-2, 1.5], "min_p": [2], "n": [0, 100000],
        "max_tokens": [-5, "many", 1e30], "max_completion_tokens": [-5], "frequency_penalty": [3],
        "repetition_penalty": [0], "seed": [1.5, "x"], "stop": [7, [7]], "stop_token_ids": [[99999]],
        "logit_bias": [{"99999": 1}, {"1": 101}, []], "stream": ["yes"], "allowed_token_ids": [[]],
        "request_id": ["x".repeat(1000)], "tools": [[{"type": "function", "function": {"name": "a"}}]],
        "tool_choice": ["required"],
        "response_format": [{"type": "yaml"}], "structural_tag": ["{}"], "guided_json": [{}],
        "suffix": ["end"], "best_of": [2], "bad_words": [["a"]], "truncate_prompt_tokens": [5], "priority": [1],
        "cache_salt": ["", 5], "n_predict": [-2], "beam_width": [2], "watermark": [true], "dynatemp_range": [0.5],
        "return_routed_experts": [true], "lora": [[{"id": 0}]], "max_dynamic_patch": [4],
        "chat_template": ["{{ x }}"], "reasoning_effort": ["heroic"], "modalities": [["audio"]],
    });
    for (path, base) in [(CHAT, user("Hi")), (COMPLETIONS, json!({"prompt": "Hi", "stream": true}))] {
        for (field, values) in bad.as_object().unwrap() {
            for value in values.as_array().unwrap() {
                server.assert_refused(path, &with(&base, json!({field: value})), field);
            }
        }
    }
    assert_eq!(server.service.counters().steps, 0);
}

#[test]
fn a_bad_prompt_is_refused_by_its_path() {
    let server = Server::tiny();
    let image = json!([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    for (path, body, field) in [
        (CHAT, json!({}), "messages"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": "Hi"}), "messages"),
        (CHAT, json!({"messages": [{"content": "Hi"}]}), "messages[0]"),
        (CHAT, json!({"messages": [{"role": "wizard", "content": "Hi"}]}), "messages"),
        (CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [{}]}]}), "messages[0].tool_calls[0]"),
        (CHAT, user(5), "messages[0].content"),
        (CHAT, user(image), "messages"),
        (CHAT, user(json!([{"type": "video_url"}])), "messages[0].content[0]"),
        (CHAT, user(json!([{"type": "text", "text": 5}])), "messages[0].content[0].text"),
        (CHAT, with(&user("Hi"), json!({"echo": true})), "echo"),
        (COMPLETIONS, json!({}), "prompt"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
        (COMPLETIONS, json!({"prompt": [[]]}), "prompt"),
        (COMPLETIONS, json!({"prompt": 5}), "prompt"),
        (COMPLETIONS, json!({"prompt": [1, "a"]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [-1]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [99999]}), "prompt"),
        (COMPLETIONS, json!({"prompt": vec!["a"; limits::PROMPTS + 1]}), "prompt"),
        ("/tokenize", json!({}), "prompt"),
        ("/tokenize", with(&user("Hi"), json!({"tools": [{}]})), "tools[0]"),
        ("/detokenize", json!({}), "tokens"),
        ("/detokenize", json!({"tokens": [99999]}), "tokens"),
    ] {
        server.assert_refused(path, &body, field);
    }
}

#[test]
fn a_prompt_past_the_context_names_both_counts_and_a_large_limit_is_clamped() {
    let server = Server::tiny();
    let long = with(&user(" lamp".repeat(9000)), json!({"stream": true}));
    let count = server.post("/tokenize", &long)["count"].to_string();
    let message = server.assert_refused(CHAT, &long, "messages");
    assert!(message.contains(&count) && message.contains("8192"), "{message}");
    assert_eq!(server.send(CHAT, long.to_string()).1["error"]["code"], "context_length_exceeded");

    let body = with(&user(" lamp".repeat(8100)), json!({"max_tokens": 32000, "ignore_eos": true}));
    let reply = server.post(CHAT, &body);
    assert_eq!(json!([reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]]), json!([8192, "length"]));
}

#[test]
fn malformed_json_says_where() {
    let server = Server::tiny();
    let deep =
        format!(r#"{{"messages": [], "chat_template_kwargs": {{"a": {}{}}}}}"#, "[".repeat(9999), "]".repeat(9999));
    let long = json!({"messages": [], "top_k": "x".repeat(1 << 20)}).to_string();
    for (body, cause) in [
        (&b""[..], "JSON object"),
        (b"[1]", "JSON object"),
        (b"{'messages': []}", "line 1 column 2"),
        (br#"{"messages": []} x"#, "trailing characters"),
        (br#"{"messages": [{"role": "user""#, "`messages`"),
        (br#"{"temperature": NaN}"#, "`temperature`"),
        (br#"{"messages": [{"role": "user", "content": "\ud83d"}]}"#, "`messages[0].content`"),
        (b"{\"messages\": \"\xe9\"}", "UTF-8"),
        (deep.as_bytes(), "`chat_template_kwargs"),
        (long.as_bytes(), "expected a whole number"),
    ] {
        let (status, reply) = server.send(CHAT, body);
        let message = reply["error"]["message"].as_str().unwrap();
        assert!(status == 400 && message.contains(cause) && message.len() < 400, "{status} {cause}: {message}");
    }
}

#[test]
fn unknown_routes_and_methods_have_the_same_shape() {
    let server = Server::tiny();
    for ((status, reply), expected, named) in
        [(server.send("/chat/completions", "{}"), 404, "/chat/completions"), (server.get(CHAT), 405, "GET")]
    {
        assert_eq!((status, &reply["error"]["type"]), (expected, &json!("invalid_request_error")));
        assert!(reply["error"]["message"].as_str().unwrap().contains(named));
    }
}

#[test]
fn a_large_body_is_read_and_an_oversized_one_is_refused() {
    let server = Server::tiny();
    server.post(COMPLETIONS, &json!({"prompt": "a", "unknown": "x".repeat(6 << 20)}));
    let size = limits::request_bytes(false) + (8 << 20);
    let declared = server.send(COMPLETIONS, vec![b' '; size]);
    let chunked = server.send(COMPLETIONS, ureq::SendBody::from_owned_reader(std::io::repeat(b' ').take(size as u64)));
    for (status, reply) in [declared, chunked] {
        assert_eq!((status, &reply["error"]["code"]), (413, &json!("body_too_large")));
    }
}
