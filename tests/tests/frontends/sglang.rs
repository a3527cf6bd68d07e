//! The shapes of SGLang's `/generate` and `/v1/score`.

use serde_json::{Value, json};

use crate::server::{Server, with};

const GENERATE: &str = "/generate";
const SCORE: &str = "/v1/score";

fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn one_prompt_gives_an_object_that_agrees_with_completions() {
    let server = Server::tiny();
    let sampling = json!({"max_new_tokens": 6, "temperature": 0});
    let reply = server.post(GENERATE, &json!({"text": " lamp lamp", "rid": "mine", "sampling_params": sampling}));
    let body = json!({"prompt": " lamp lamp", "max_tokens": 6, "temperature": 0, "return_token_ids": true});
    let choice = &server.post("/v1/completions", &body)["choices"][0];
    assert_eq!((&reply["text"], &reply["output_ids"]), (&choice["text"], &choice["token_ids"]));
    let meta = json!({
        "id": "mine", "finish_reason": {"type": "length", "length": 6}, "prompt_tokens": 2, "completion_tokens": 6,
        "cached_tokens": 0, "reasoning_tokens": 0, "num_retractions": 0, "weight_version": "default",
        "e2e_latency": reply["meta_info"]["e2e_latency"].as_f64().unwrap(),
        "spec_num_proposed_drafts": 0, "spec_num_correct_drafts": 0, "spec_accept_rate": 0.0,
        "spec_accept_length": 1.2, "spec_verify_ct": 5,
    });
    assert_eq!(reply["meta_info"], meta);
}

#[test]
fn a_batch_takes_options_for_each_prompt_and_streams_cumulatively() {
    let server = Server::tiny();
    let body = json!({
        "input_ids": [[10, 11, 12, 13], [20, 21]], "return_logprob": [true, false], "logprob_start_len": [2, -1],
        "top_logprobs_num": 2, "return_text_in_logprobs": true,
        "sampling_params": [{"max_new_tokens": 20, "sampling_seed": 1, "ignore_eos": true}, {"logit_bias": {"2": 100}}],
    });
    let replies = server.post(GENERATE, &body);
    let (first, second) = (&replies[0]["meta_info"], &replies[1]["meta_info"]);
    let text = &server.post("/detokenize", &json!({"tokens": [12]}))["prompt"];
    assert_eq!(
        (length(&first["input_token_logprobs"]), &first["input_token_logprobs"][0]),
        (2, &json!([null, 12, text]))
    );
    assert!(first["input_top_logprobs"][0].is_null() && length(&first["input_top_logprobs"][1]) == 2);
    assert_eq!((length(&first["output_top_logprobs"]), &first["output_token_logprobs_length"]), (20, &json!(20)));
    assert_eq!(second["finish_reason"], json!({"type": "stop", "matched": 2}));
    assert!(second.get("output_token_logprobs").is_none());

    let events: Vec<_> = server.stream(GENERATE, &body).collect();
    for (index, whole) in replies.as_array().unwrap().iter().enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["index"] == index).collect();
        let (last, earlier) = own.split_last().unwrap();
        for pointer in ["/text", "/output_ids", "/meta_info/finish_reason", "/meta_info/output_token_logprobs"] {
            assert_eq!(last.pointer(pointer), whole.pointer(pointer));
        }
        for event in earlier {
            assert!(event["meta_info"]["finish_reason"].is_null());
            assert!(whole["text"].as_str().unwrap().starts_with(event["text"].as_str().unwrap()));
        }
    }
}

#[test]
fn with_no_new_tokens_the_chosen_ids_still_have_one_row_which_scoring_agrees_with() {
    let server = Server::tiny();
    let body = json!({
        "text": "a lamp b", "return_logprob": true, "token_ids_logprob": [40, 30], "sampling_params": {"max_new_tokens": 0},
    });
    let rows = &server.post(GENERATE, &body)["meta_info"]["output_token_ids_logprobs"];
    let logprobs = json!([rows[0][0][0], rows[0][1][0]]);
    assert_eq!(*rows, json!([[[logprobs[0], 40, null], [logprobs[1], 30, null]]]));

    // Strings are joined before they are tokenized, so a word may span the query and the item.
    let body = json!({"query": "a la", "items": "mp b", "label_token_ids": [40, 30], "return_token_logprobs": true});
    let reply = server.post(SCORE, &body);
    assert_eq!(reply["token_logprobs"], json!([logprobs]));
    assert_eq!(
        json!([reply["object"], reply["model"], reply["pooled_hidden_states"]]),
        json!(["scoring", "served", null])
    );
    let swapped = with(&body, json!({"query": "mp b", "items": ["a la"], "item_first": true}));
    assert_eq!(server.post(SCORE, &swapped)["scores"], reply["scores"]);

    let [first, second] = numbers(&logprobs)[..] else { panic!("two labels") };
    assert!((numbers(&reply["scores"][0])[1] / second.exp() - 1.0).abs() < 1e-5);
    let softened = server.post(SCORE, &with(&body, json!({"apply_softmax": true, "temperature": 2})));
    assert!((numbers(&softened["scores"][0])[0] - 1.0 / (1.0 + ((second - first) / 2.0).exp())).abs() < 1e-5);
}

#[test]
fn scoring_sums_usage_and_accepts_no_query_or_no_items() {
    let server = Server::tiny();
    let reply = server.post(SCORE, &json!({"query": [5, 6], "items": [[7], [8, 9]], "label_token_ids": [[1], [2, 3]]}));
    assert_eq!([length(&reply["scores"][0]), length(&reply["scores"][1])], [1, 2]);
    assert_eq!(
        (&reply["usage"], &reply["token_logprobs"]),
        (&json!({"prompt_tokens": 7, "total_tokens": 7}), &json!(null))
    );
    let alone = server.post(SCORE, &json!({"query": "", "items": [[5, 6, 7]], "label_token_ids": [1]}));
    assert_eq!(alone["scores"][0], reply["scores"][0]);
    assert_eq!(server.post(SCORE, &json!({"query": "a", "items": [], "label_token_ids": [1]}))["scores"], json!([]));
}

#[test]
fn refusals_use_sglangs_names() {
    let server = Server::tiny();
    for (extra, field) in [
        (json!({"text": null}), "text"),
        (json!({"text": []}), "text"),
        (json!({"input_ids": [1]}), "text"),
        (json!({"text": null, "input_ids": [99999]}), "input_ids"),
        (json!({"image_data": "a.png"}), "image_data"),
        (json!({"sampling_params": 5}), "sampling_params"),
        (json!({"text": vec!["a"; 1000], "sampling_params": {"stop": "x".repeat(40_000)}}), "stop"),
        (json!({"text": vec!["a"; 1000], "rid": "x".repeat(40_000)}), "rid"),
        (json!({"sampling_params": [{}, {}]}), "sampling_params"),
        (json!({"sampling_params": {"top_k": 0}}), "top_k"),
        (json!({"sampling_params": {"top_p": "high"}}), "sampling_params.top_p"),
        (json!({"sampling_params": {"max_new_tokens": -1}}), "max_new_tokens"),
        (json!({"sampling_params": {"json_schema": "{"}}), "json_schema"),
    ] {
        server.assert_refused(GENERATE, &with(&json!({"text": "a"}), extra), field);
    }
    for (extra, field) in [
        (json!({"items": null}), "items"),
        (json!({"items": [[1]]}), "items"),
        (json!({"query": ["a", "b"]}), "query"),
        (json!({"temperature": 2}), "temperature"),
        (json!({"temperature": 0, "apply_softmax": true}), "temperature"),
        (json!({"text_1": "a"}), "text_1"),
    ] {
        server.assert_refused(
            SCORE,
            &with(&json!({"query": "a", "items": ["b"], "label_token_ids": [1]}), extra),
            field,
        );
    }
}
