//! Chat completions, completions and `/generate`.

use super::*;

#[test]
fn reasoning_and_a_call_are_the_same_streamed_and_not() {
    let server = serve();
    let choice = json!({"type": "function", "function": {"name": "light"}});
    let body = asking(CHAT, json!({"tool_choice": choice, "reasoning_effort": "high", "thinking_token_budget": 6}));
    let whole = server.post(CHAT, &body);
    let message = &whole["choices"][0]["message"];
    let (reasoning, id) = (message["reasoning"].as_str().unwrap(), &message["tool_calls"][0]["id"]);
    let call = json!({"id": id, "type": "function", "function": {"name": "light", "arguments": ARGUMENTS}});
    let expected = json!({
        "role": "assistant", "content": null, "refusal": null, "reasoning": reasoning, "reasoning_content": reasoning,
        "tool_calls": [call],
    });
    assert_eq!(*message, expected);
    assert_eq!(whole["choices"][0]["finish_reason"], "tool_calls");
    assert!((6..=7).contains(&whole["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap()));

    let chunks: Vec<_> = server.stream(CHAT, &body).map(|chunk| chunk["choices"][0].clone()).collect();
    for (pointer, expected) in [
        ("/delta/role", "assistant"),
        ("/delta/content", ""),
        ("/delta/reasoning", reasoning),
        ("/delta/reasoning_content", reasoning),
        ("/delta/tool_calls/0/type", "function"),
        ("/delta/tool_calls/0/function/name", "light"),
        ("/delta/tool_calls/0/function/arguments", ARGUMENTS),
        ("/finish_reason", "tool_calls"),
    ] {
        assert_eq!(joined(&chunks, pointer), expected, "{pointer}");
    }
    let deltas: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/delta/tool_calls/0")).collect();
    assert!(deltas.len() > 3 && deltas.iter().all(|delta| delta["index"] == 0));
    assert_eq!(deltas.iter().rposition(|delta| delta.get("id").is_some()), Some(0));

    let hidden = with(&body, json!({"include_reasoning": false}));
    assert!(server.post(CHAT, &hidden)["choices"][0]["message"].get("reasoning").is_none());
    assert!(server.stream(CHAT, &hidden).all(|chunk| !chunk["choices"].to_string().contains("reasoning")));
}

#[test]
fn parallel_calls_are_numbered_and_can_be_turned_off() {
    let server = serve();
    let ends = server.service.info().end_token_ids.iter();
    let never_end: Value = ends.map(|id| (id.to_string(), json!(-100))).collect();
    let body = asking(CHAT, json!({"tool_choice": "required", "logit_bias": never_end}));
    let chunks: Vec<_> = server.stream(CHAT, &body).collect();
    let deltas = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0"));
    let starts: Vec<_> = deltas.filter(|delta| delta.get("id").is_some()).collect();
    assert_eq!([&starts[0]["index"], &starts[1]["index"]], [0, 1]);
    assert_ne!(starts[0]["id"], starts[1]["id"]);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");

    let single = server.post(CHAT, &with(&body, json!({"parallel_tool_calls": false})));
    assert_eq!(list(&single["choices"][0]["message"]["tool_calls"]).len(), 1);
}

#[test]
fn every_spelling_of_a_constraint_is_followed() {
    let server = serve();
    let wrapped = json!({"name": "reply", "schema": schema(), "strict": true});
    for (extra, expected) in [
        (json!({"response_format": {"type": "json_schema", "json_schema": wrapped}}), ARGUMENTS),
        (json!({"structured_outputs": {"json": schema(), "regex": null, "disable_any_whitespace": false}}), ARGUMENTS),
        (json!({"structured_outputs": {"json": schema().to_string()}}), ARGUMENTS),
        (json!({"structured_outputs": {"regex": "a{3}b"}}), "aaab"),
        (json!({"structured_outputs": {"choice": ["a{3}"]}}), "a{3}"),
        (json!({"structured_outputs": {"grammar": "start: \"on\" \"ce\""}}), "once"),
        (json!({"json_schema": schema().to_string()}), ARGUMENTS),
        (json!({"regex": "a{3}b", "json_schema": "", "ebnf": null}), "aaab"),
        (json!({"ebnf": "root ::= \"tw\" \"ice\""}), "twice"),
    ] {
        let extra = with(&extra, json!({"max_tokens": 60}));
        let chat = server.post(CHAT, &with(&asking(CHAT, extra.clone()), json!({"tools": null})));
        let completion = server.post("/v1/completions", &with(&extra, json!({"prompt": "a"})));
        let generated = server.post("/generate", &json!({"text": "a", "sampling_params": extra}));
        let (chat, completion) = (&chat["choices"][0], &completion["choices"][0]);
        assert_eq!([&chat["message"]["content"], &completion["text"], &generated["text"]], [expected; 3], "{extra}");
        let sglang = &generated["meta_info"]["finish_reason"]["type"];
        assert_eq!([&chat["finish_reason"], &completion["finish_reason"], sglang], ["stop"; 3]);
    }
    for field in ["response_format", "structured_outputs"] {
        let any =
            if field == "response_format" { json!({"type": "json_object"}) } else { json!({"json_object": true}) };
        let reply = server.post("/v1/completions", &json!({"prompt": "a", field: any}));
        assert!(reply["choices"][0]["text"].as_str().unwrap().starts_with('{'));
    }
}

#[test]
fn what_cannot_be_served_is_refused_in_the_spelling_that_it_came_in() {
    let server = serve();
    for (extra, field) in [
        (json!({"tools": [{"type": "custom", "custom": {"name": "a"}}]}), "tools[0]"),
        (json!({"tools": [{"function": {"name": "two words"}}]}), "tools"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "other"}}}), "tool_choice"),
        (json!({"tool_choice": {"type": "allowed_tools"}}), "tool_choice"),
        (json!({"functions": [{"name": "a"}]}), "functions"),
        (json!({"thinking_token_budget": -2}), "thinking_token_budget"),
        (json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}), "response_format"),
        (json!({"response_format": {"type": "structural_tag"}}), "response_format"),
        (json!({"structured_outputs": {"json": {"type": "lamp"}}}), "structured_outputs.json"),
        (json!({"structured_outputs": {"regex": "("}}), "structured_outputs.regex"),
        (json!({"structured_outputs": {"whitespace_pattern": " "}}), "structured_outputs.whitespace_pattern"),
        (json!({"response_format": {"type": "json_object"}, "regex": "a"}), "regex"),
    ] {
        server.assert_refused(CHAT, &asking(CHAT, with(&extra, json!({"stream": true}))), field);
    }
    server.assert_refused("/generate", &json!({"text": "a", "sampling_params": {"regex": "("}}), "regex");
    server.assert_refused("/generate", &json!({"text": "a", "regex": "a"}), "regex");
    assert_eq!(server.service.counters().steps, 0);
}

#[test]
fn other_servers_spellings_of_reasoning_and_the_limit_work_alike() {
    let server = serve();
    let usage = |extra| {
        let body = json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "n_predict": 9});
        let usage = &server.post(CHAT, &with(&body, extra))["usage"];
        ["/prompt_tokens", "/completion_tokens", "/completion_tokens_details/reasoning_tokens"]
            .map(|pointer| usage.pointer(pointer).unwrap().as_u64().unwrap())
    };
    let usual = usage(json!({"reasoning_effort": "medium", "thinking_token_budget": 3}));
    assert!(usual[0] > usage(json!({}))[0] && usual[1] == 9 && usual[2] < 9, "{usual:?}");
    assert_eq!(usage(json!({"thinking": {"type": "enabled", "budget_tokens": 3}})), usual);
    assert_eq!(usage(json!({"reasoning": {"effort": "medium"}, "thinking_token_budget": 3})), usual);
}
