//! The service as a library user calls it: what every frontend relies on, without a wire format.

mod chats;
mod grammars;
mod images;
mod load;
mod requests;
mod salts;
mod sampling;
mod scoring;
mod shutdown;
mod speculation;
mod stopping;
mod text;
mod tools;

use std::path::Path;

use russet_config::{Backend, Options, Settings};
use russet_service::{Choice, Completion, Conversation, Error, Message, Params, Prompt, Request, Role, Service};
use russet_tests::models::{self, TINY};
use serde_json::Value;

/// The CPU backend, whose answers are bit-identical whatever else runs.
fn options(model: &str) -> Options {
    Options { model: models::argument(model), backend: Backend::Cpu, threads: some(1), ..Options::default() }
}

fn start(options: Options) -> Service {
    Service::start(&Settings::new(options).unwrap()).unwrap()
}

#[track_caller]
fn assert_start_fails(options: Options, words: &[&str]) {
    let message = Service::start(&Settings::new(options).unwrap()).err().expect("it started").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn tiny() -> Service {
    start(options(TINY))
}

/// The tiny model, after `edit` has changed a copy of its folder.
fn edited(edit: impl FnOnce(&Path)) -> Service {
    let copy = models::scratch_copy(TINY);
    edit(copy.path());
    start(Options { model: copy.path().display().to_string(), ..options(TINY) })
}

fn set_key(file: &Path, key: &str, value: impl Into<Value>) {
    let mut json: Value = serde_json::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
    json[key] = value.into();
    std::fs::write(file, json.to_string()).unwrap();
}

fn some(size: usize) -> Option<std::num::NonZeroUsize> {
    Some(size.try_into().unwrap())
}

fn text(text: &str) -> Prompt {
    Prompt::Text(text.into())
}

fn user(text: &str) -> Prompt {
    Prompt::Chat(Conversation::new(vec![Message::new(Role::User, text)]))
}

/// A prompt of exactly `tokens` tokens.
fn lamps(tokens: usize) -> Prompt {
    text(&" lamp".repeat(tokens))
}

fn greedy(max_tokens: i64) -> Params {
    Params { max_tokens: Some(max_tokens), temperature: Some(0.0), ..Params::default() }
}

/// Samples exactly `max_tokens` tokens.
fn seeded(seed: u64, max_tokens: i64) -> Params {
    Params { max_tokens: Some(max_tokens), seed: Some(seed), ignore_eos: true, ..Params::default() }
}

async fn complete(service: &Service, request: Request) -> Completion {
    service.generate(request).await.unwrap().complete().await.unwrap()
}

async fn answer(service: &Service, prompt: Prompt, params: Params) -> Choice {
    let [choice] = complete(service, Request::new(prompt, params)).await.choices.try_into().unwrap();
    choice
}

async fn refusal(service: &Service, request: Request) -> Error {
    service.generate(request).await.err().expect("the request was admitted")
}

fn ids(choice: &Choice) -> Vec<u32> {
    choice.output.tokens.iter().map(|token| token.id).collect()
}

/// Requires that the engine holds no request. It takes commands in order, so it has seen every cancellation by the
/// time that it finishes a later request.
async fn assert_idle(service: &Service) {
    answer(service, text("?"), greedy(2)).await;
    let counters = service.counters();
    assert_eq!((counters.running, counters.waiting), (0, 0));
}
