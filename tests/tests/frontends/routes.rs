//! What holds on every route that `/openapi.json` lists, tried with its own examples.

use std::num::NonZeroUsize;

use russet_config::Options;
use russet_tests::models::TINY;
use serde_json::{Value, json};

use crate::server::{ENDLESS_CHOICES, ENDLESS_TOKENS, Server, options, read_json, with};

/// The routes that run the model, each with its example.
fn generating(server: &Server) -> Vec<(String, Value)> {
    let document = server.get("/openapi.json").1;
    let example = |(path, item): (&String, &Value)| {
        let reference = item.pointer("/post/requestBody/content/application~1json/schema/$ref")?.as_str()?;
        Some((path.clone(), document.pointer(&reference[1..])?["examples"][0].clone()))
    };
    let routes = document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(path, _)| !path.contains("token") && !path.ends_with("/render"));
    let routes: Vec<_> = routes.filter_map(example).collect();
    assert_eq!(routes.len(), 6);
    routes
}

#[test]
fn only_the_same_salt_shares_the_cache() {
    let server = Server::tiny();
    for (path, example) in generating(&server) {
        let cached = |extra: Value| {
            let before = server.service.counters().cached_tokens;
            // One item, since several would share their query.
            server.post(&path, &with(&with(&example, json!({"items": "Lyon"})), extra));
            server.service.counters().cached_tokens > before
        };
        let salted = |name: &str| json!({"cache_salt": format!("{name}{path}")});
        assert_eq!([salted("a"), salted("b"), salted("a")].map(cached), [false, false, true], "{path}");
        if path != "/v1/score" {
            let keyed = with(&salted("a"), json!({"extra_key": "b"}));
            assert_eq!([keyed.clone(), keyed].map(cached), [false, true], "{path}");
        }
    }
}

#[test]
fn a_full_queue_says_when_to_retry_in_each_apis_shape() {
    let max_queued_seqs = NonZeroUsize::new(ENDLESS_CHOICES as usize - 1).unwrap();
    let server = Server::start(Options { max_num_seqs: NonZeroUsize::MIN, max_queued_seqs, ..options(TINY) });
    let routes = generating(&server);
    let endless = json!({"prompt": "a", "n": ENDLESS_CHOICES, "max_tokens": ENDLESS_TOKENS, "ignore_eos": true});
    let mut admitted = vec![server.reply("/v1/completions", with(&endless, json!({"stream": true})).to_string())];
    for (path, example) in routes {
        // Now and then a choice ends, and leaves a place to fill.
        let reply = loop {
            match server.reply(&path, with(&example, json!({"stream": true})).to_string()) {
                reply if reply.status() == 200 && admitted.len() < 20 => admitted.push(reply),
                reply => break reply,
            }
        };
        assert!(reply.headers()["retry-after"].to_str().unwrap().parse::<u32>().unwrap() > 0);
        let (status, body) = read_json(reply);
        assert_eq!((status, &body["error"]["type"]), (429, &json!("rate_limit_error")), "{path}");
        assert_eq!(body["type"] == "error", path == "/v1/messages");
    }
}

#[test]
fn a_replys_id_holds_the_requests() {
    let server = Server::tiny();
    for (path, example) in generating(&server).into_iter().filter(|(path, _)| path != "/v1/score") {
        let reply = server.reply(&path, example.to_string());
        let logged = reply.headers()["x-request-id"].to_str().unwrap().to_owned();
        let (_, body) = read_json(reply);
        let id = body.get("id").unwrap_or(&body["meta_info"]["id"]).as_str().unwrap();
        assert!(id.ends_with(&logged), "{path}: {id} and {logged}");
    }
}
