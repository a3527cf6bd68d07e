//! Long pieces of writing leave the thread that all streams share. A server starts no other until it needs one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use russet_grpc::proto::{GenerateRequest, Params};
use russet_tests::models::TINY;
use serde_json::json;
use tokio::runtime::Builder;

use crate::server::{Server, options};

/// Checks that `stream` is offloaded with 128 alternatives for each token of its prompt, and not with one.
async fn assert_only_many_are_offloaded(stream: impl AsyncFn(&Server, Vec<u32>, u32)) {
    let started = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&started);
    let mut runtime = Builder::new_current_thread();
    runtime.enable_all().on_thread_start(move || flag.store(true, Ordering::SeqCst));
    let server = Server::start_on(runtime.build().unwrap(), options(TINY));
    for (alternatives, is_offloaded) in [(1, false), (128, true)] {
        stream(&server, vec![20; 300], alternatives).await;
        assert_eq!(started.load(Ordering::SeqCst), is_offloaded);
    }
}

#[tokio::test]
async fn the_logprobs_of_a_streamed_prompt_are_written_on_another_thread() {
    assert_only_many_are_offloaded(async |server, prompt, top| {
        let body = json!({"prompt": prompt, "max_tokens": 1, "echo": true, "logprobs": top});
        server.stream("/v1/completions", &body).for_each(drop);
    })
    .await;
    assert_only_many_are_offloaded(async |server, prompt, top| {
        let body = json!({
            "input_ids": prompt, "return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": top,
            "sampling_params": {"max_new_tokens": 1},
        });
        server.stream("/generate", &body).for_each(drop);
    })
    .await;
    assert_only_many_are_offloaded(async |server, prompt, top| {
        let params = Params { max_tokens: Some(1), prompt_logprobs: Some(top), ..Params::default() };
        let request = GenerateRequest { prompts: vec![prompt.into()], params: Some(params) };
        let mut events = server.grpc().await.generate_stream(request).await.unwrap().into_inner();
        while events.message().await.unwrap().is_some() {}
    })
    .await;
}
