//! OpenAI's Responses API.

use super::*;

#[test]
fn reasoning_and_an_answer_are_the_same_streamed_and_not() {
    let server = serve();
    let text = json!({"format": {"type": "json_schema", "name": "reply", "schema": schema()}});
    let extra = json!({"text": text, "tools": [], "reasoning": {"effort": "low"}, "thinking_token_budget": 6});
    let body = asking(RESPONSES, extra);
    let whole = server.post(RESPONSES, &body);
    let [reasoning, message] = list(&whole["output"]) else { panic!("{whole}") };
    assert_eq!(["object", "status", "model"].map(|field| &whole[field]), ["response", "completed", "served"]);
    assert_eq!(message["content"][0]["text"], ARGUMENTS);

    let events: Vec<_> = server.named_stream(RESPONSES, &body).collect();
    let item = |kind: &str| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let items = ["reasoning_text", "output_text"].map(item).join(" ");
    assert_eq!(outline(&events), format!("created in_progress {items} completed"));
    assert_eq!(joined(&events, "/delta"), format!("{}{ARGUMENTS}", reasoning["content"][0]["text"].as_str().unwrap()));
    let last = &events.last().unwrap()["response"];
    assert_eq!(
        [&last["output"][0]["content"], &last["output"][1]["content"]],
        [&reasoning["content"], &message["content"]]
    );
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if let Some(index) = event["output_index"].as_u64() {
            assert_eq!(*event.get("item_id").unwrap_or(&event["item"]["id"]), last["output"][index as usize]["id"]);
        }
    }
}

#[test]
fn a_groups_functions_reach_the_prompt_and_a_hosted_tool_does_not() {
    let server = serve();
    let member = json!({"type": "function", "name": "light", "parameters": schema()});
    let group = json!({"type": "namespace", "name": "home", "description": "The house.", "tools": [member]});
    let extra =
        json!({"tools": [{"type": "web_search"}, group], "tool_choice": "required", "parallel_tool_calls": false});
    let events: Vec<_> = server.named_stream(RESPONSES, &asking(RESPONSES, extra.clone())).collect();
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    assert_eq!(outline(&events), format!("created in_progress {call} completed"));
    assert_eq!(joined(&events, "/delta"), ARGUMENTS);
    let call = &events.last().unwrap()["response"]["output"][0];
    let fields = ["type", "namespace", "name", "arguments"].map(|field| &call[field]);
    assert_eq!(fields, ["function_call", "home", "light", ARGUMENTS]);

    let replayed = server.post(RESPONSES, &with(&offering(RESPONSES, json!([call])), extra));
    let flat = json!({"name": "home__light", "description": "The house.", "parameters": schema()});
    let turn =
        json!({"role": "assistant", "tool_calls": [{"function": {"name": "home__light", "arguments": ARGUMENTS}}]});
    let expected = server.post("/tokenize", &json!({"messages": [turn], "tools": [{"function": flat}]}));
    assert_eq!(replayed["usage"]["input_tokens"], expected["count"]);
}

#[test]
fn a_custom_tool_is_a_function_of_one_string_to_the_model() {
    let server = serve();
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let tools = json!([{"type": "custom", "name": "patch", "description": "Edits.", "format": format}]);
    // The biases favour characters that need escapes, and then the end of the string.
    let token = |text: &str| {
        server.post("/tokenize", &json!({"prompt": text, "add_special_tokens": false}))["tokens"][0].to_string()
    };
    let bias = json!({token("\\"): 90, token("n"): 80, token("\""): 70, token("}"): 60});
    let extra = json!({"tools": tools, "tool_choice": {"type": "custom", "name": "patch"}, "logit_bias": bias, "frequency_penalty": 2});
    let events: Vec<_> = server.named_stream(RESPONSES, &asking(RESPONSES, extra.clone())).collect();
    let steps = "output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done";
    assert_eq!(outline(&events), format!("created in_progress {steps} completed"));
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(
        ["type", "name", "input"].map(|field| &call[field]),
        ["custom_tool_call", "patch", &joined(&events, "/delta")]
    );

    let input = json!({"type": "string", "description": "The tool's whole input. It must match this lark grammar:\nstart: /.+/"});
    let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
    let function = json!([{"function": {"name": "patch", "description": "Edits.", "parameters": parameters}}]);
    let same = json!({"tools": function, "tool_choice": {"function": {"name": "patch"}}});
    let chat = server.post(CHAT, &asking(CHAT, with(&extra, same)));
    let turn = &chat["choices"][0]["message"];
    let arguments: Value =
        serde_json::from_str(turn["tool_calls"][0]["function"]["arguments"].as_str().unwrap()).unwrap();
    assert_eq!(arguments["input"], call["input"]);

    let result = json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done."});
    let replayed = server.post(RESPONSES, &with(&offering(RESPONSES, json!([call, result])), extra));
    let turns = json!([turn, {"role": "tool", "content": "Done."}]);
    let expected = server.post("/tokenize", &json!({"messages": turns, "tools": function}));
    assert_eq!(replayed["usage"]["input_tokens"], expected["count"]);
}

#[test]
fn the_token_limit_leaves_a_response_incomplete() {
    let server = serve();
    let body = json!({"input": "Hi", "max_output_tokens": 3, "regex": "a{99}"});
    let last = server.named_stream(RESPONSES, &body).last().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    for response in [&last["response"], &server.post(RESPONSES, &body)] {
        assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    }
}

#[test]
fn what_needs_state_or_cannot_be_read_is_refused() {
    let server = serve();
    for (extra, field) in [
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": " lamp".repeat(9000)}), "input"),
        (json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "input[0]"),
        (json!({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}), "input[0].content[0]"),
        (json!({"input": [{"type": "function_call", "name": "a"}]}), "input[0].call_id"),
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"background": true}), "background"),
        (json!({"truncation": "auto"}), "truncation"),
        (json!({"include": ["message.output_text.logprobs"]}), "include"),
        (json!({"tools": [{"type": "shell"}]}), "tools[0]"),
        (json!({"tool_choice": {"type": "web_search"}}), "tool_choice"),
        (json!({"reasoning": {"effort": "heroic"}}), "reasoning.effort"),
        (json!({"max_output_tokens": -1}), "max_output_tokens"),
        (json!({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}), "text.format"),
    ] {
        server.assert_refused(RESPONSES, &asking(RESPONSES, extra), field);
    }
    assert_eq!(server.service.counters().steps, 0);
}

#[test]
fn user_items_in_a_row_are_one_turn() {
    let server = serve();
    let tokens = |input| {
        server.post(RESPONSES, &json!({"input": input, "max_output_tokens": 1}))["usage"]["input_tokens"].clone()
    };
    let [first, second] = ["Context.", "Hi"].map(|text| json!({"role": "user", "content": text}));
    assert_eq!(tokens(json!([first, second])), tokens(json!("Context.\nHi")));
}
