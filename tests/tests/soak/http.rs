//! Questions in the words of each HTTP API.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::PATIENCE;
use crate::client::{Manner, Miss};
use crate::question::{Answer, Choice, Question, Route};

pub struct Connection {
    address: SocketAddr,
    agent: ureq::Agent,
}

impl Connection {
    pub fn new(address: SocketAddr) -> Self {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        Self { address, agent: config.timeout_global(Some(PATIENCE)).build().into() }
    }

    pub fn ask(&self, question: &Question, manner: Manner) -> Result<Answer, Miss> {
        let lost = |error| match error {
            ureq::Error::Timeout(_) => manner.timed_out(question),
            error => panic!("{question:?} lost its connection: {error}"),
        };
        let (path, body) = request(question);
        let request = self.post(path).config().timeout_global(Some(manner.time_limit(question))).build();
        let mut reply = request.send(body.to_string()).map_err(lost)?;
        let mut answer = Answer::empty(question);
        if question.stream && reply.status() == 200 {
            let lines = BufReader::new(reply.into_body().into_reader()).lines();
            let events = lines.filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned()));
            for (index, event) in (0..).zip(events.filter(|event| event != "[DONE]")) {
                manner.before_event(index)?;
                absorb(&mut answer, question.route, &serde_json::from_str(&event).unwrap())?;
            }
            return Ok(answer);
        }
        let body: Value = serde_json::from_str(&reply.body_mut().read_to_string().map_err(lost)?).unwrap();
        match reply.status().as_u16() {
            429 if reply.headers().contains_key("retry-after") => Err(Miss::Busy),
            500 => Err(Miss::Failed(body["error"]["message"].to_string())),
            200 => {
                let parts = body.as_array().map_or(std::slice::from_ref(&body), Vec::as_slice);
                for (index, part) in parts.iter().enumerate() {
                    let mut part = part.clone();
                    part["index"] = index.into();
                    absorb(&mut answer, question.route, &part)?;
                }
                Ok(answer)
            }
            status => panic!("{question:?} got {status}: {body}"),
        }
    }

    fn post(&self, path: &str) -> ureq::RequestBuilder<ureq::typestate::WithBody> {
        self.agent.post(format!("http://{}{path}", self.address)).content_type("application/json")
    }
}

/// Has the server compute a prompt of `length` tokens.
pub fn prefill(address: SocketAddr, length: usize) {
    let body = json!({"prompt": vec![70; length], "max_tokens": 1}).to_string();
    assert_eq!(Connection::new(address).post("/v1/completions").send(body).unwrap().status(), 200);
}

fn request(question: &Question) -> (&'static str, Value) {
    let &Question { stream, seed, n, max_tokens, temperature, logprobs, stop, .. } = question;
    let allowed = Some(&question.allowed_tokens).filter(|tokens| !tokens.is_empty());
    let mut sampling = json!({"seed": seed, "n": n, "max_tokens": max_tokens, "temperature": temperature,
        "stop": stop, "json_schema": question.schema(), "allowed_token_ids": allowed});
    let (system, user, prompt) = (question.system(), question.user(), question.prompt());
    let turns = json!([{"role": "system", "content": system}, {"role": "user", "content": user}]);
    let usage = stream.then(|| json!({"include_usage": true}));
    let (path, mut body) = match question.route {
        Route::Chat => (
            "/v1/chat/completions",
            json!({"messages": turns, "logprobs": logprobs.is_some(), "top_logprobs": logprobs, "stream_options": usage}),
        ),
        Route::Completions => {
            ("/v1/completions", json!({"prompt": prompt, "logprobs": logprobs, "stream_options": usage}))
        }
        Route::Responses => ("/v1/responses", json!({"input": turns})),
        Route::Messages => ("/v1/messages", json!({"system": system, "messages": [turns[1]]})),
        Route::Generate => (
            "/generate",
            json!({"text": prompt, "sampling_params": sampling.take(), "return_logprob": logprobs.is_some(),
                "top_logprobs_num": logprobs}),
        ),
        Route::Score => {
            let items: Vec<_> = (0..n).map(|item| format!(" {user} {item}")).collect();
            sampling.take();
            (
                "/v1/score",
                json!({"query": system, "items": items, "label_token_ids": [70, 71], "return_token_logprobs": true}),
            )
        }
        Route::Grpc => unreachable!("that is another connection's"),
    };
    body.as_object_mut().unwrap().extend(sampling.as_object().cloned().unwrap_or_default());
    (body["stream"], body["cache_salt"]) = (stream.into(), question.cache_salt().into());
    (path, body)
}

/// Adds one event of a stream, or a whole reply.
fn absorb(answer: &mut Answer, route: Route, event: &Value) -> Result<(), Miss> {
    let response = event.get("response").unwrap_or(event);
    if let Some(message) = response["error"]["message"].as_str() {
        return Err(Miss::Failed(message.into()));
    }
    let (usage, first) = (&response["usage"], &mut answer.choices[0]);
    first.tokens = count(&usage["completion_tokens"]).max(count(&usage["output_tokens"])).max(first.tokens);
    let details = [&usage["prompt_tokens_details"], &usage["input_tokens_details"]].map(|it| &it["cached_tokens"]);
    answer.cached_tokens += details.into_iter().chain([&usage["cache_read_input_tokens"]]).map(count).sum::<usize>();
    match route {
        Route::Chat | Route::Completions => {
            for part in list(&event["choices"]) {
                let choice = &mut answer.choices[count(&part["index"])];
                choice.append([&part["text"], &part["message"]["content"], &part["delta"]["content"]]);
                choice.end(&part["finish_reason"]);
                let chat_logprobs = list(&part["logprobs"]["content"]).map(|token| &token["logprob"]);
                choice.logprobs.extend(chat_logprobs.chain(list(&part["logprobs"]["token_logprobs"])).map(number));
            }
        }
        Route::Messages => {
            first.append(list(&event["content"]).chain([&event["delta"]]).map(|block| &block["text"]));
            first.end(&event.get("delta").unwrap_or(event)["stop_reason"]);
        }
        Route::Responses => {
            let parts = list(&event["output"]).flat_map(|item| list(&item["content"]));
            first.append(parts.filter(|part| part["type"] == "output_text").map(|part| &part["text"]));
            first.append((event["type"] == "response.output_text.delta").then(|| &event["delta"]));
            if !usage.is_null() {
                first.end(&response["status"]);
            }
        }
        Route::Generate => {
            let (meta, index) = (&event["meta_info"], count(&event["index"]));
            let logprobs = list(&meta["output_token_logprobs"]).map(|token| number(&token[0])).collect();
            // Each event repeats all that came before.
            answer.choices[index] = Choice { logprobs, tokens: count(&meta["completion_tokens"]), ..Choice::default() };
            answer.choices[index].append([&event["text"]]);
            answer.choices[index].end(&meta["finish_reason"]["type"]);
            answer.cached_tokens += if index == 0 { count(&meta["cached_tokens"]) } else { 0 };
        }
        Route::Score => {
            for (choice, logprobs) in answer.choices.iter_mut().zip(list(&event["token_logprobs"])) {
                choice.logprobs = list(logprobs).map(number).collect();
                choice.end(&event["object"]);
            }
        }
        Route::Grpc => unreachable!("that is another connection's"),
    }
    Ok(())
}

impl Choice {
    /// Takes those of `values` that are text.
    fn append<'a>(&mut self, values: impl IntoIterator<Item = &'a Value>) {
        self.text.extend(values.into_iter().filter_map(Value::as_str));
    }

    fn end(&mut self, reason: &Value) {
        self.finish = reason.as_str().map(Into::into).or(self.finish.take());
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or(0) as usize
}

fn number(value: &Value) -> f64 {
    value.as_f64().expect("a logprob is a number")
}
