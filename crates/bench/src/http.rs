//! A client of OpenAI's streamed completions and chats, and SGLang's scoring.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use ureq::http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use ureq::middleware::MiddlewareNext;
use ureq::{Agent, Body, SendBody};

use crate::client::{Client, Completion, LABELS, Reply, Stream, TIMEOUT};
use crate::workload::{TOP_K, TOP_P};

#[derive(Clone)]
pub struct HttpClient {
    agent: Agent,
    origin: String,
    /// Laid over every request's body. Holds the model's name.
    fields: Map<String, Value>,
}

impl HttpClient {
    /// Asks the server for its model's name, unless `fields` has one.
    pub fn new(origin: &str, api_key: Option<&str>, mut fields: Map<String, Value>) -> Result<Self> {
        let config = russet_checkpoint::http_agent_config().http_status_as_error(false).timeout_global(Some(TIMEOUT));
        let authorization = api_key.map(|key| HeaderValue::try_from(format!("Bearer {key}")));
        let authorization = authorization.transpose().context("--api-key must be one line of ASCII")?;
        let config = config.middleware(move |mut request: Request<SendBody>, next: MiddlewareNext| {
            request.headers_mut().extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
            next.handle(request)
        });
        // Each request has a connection of its own, straight to the server.
        let agent = config.proxy(None).max_idle_connections(0).build().new_agent();
        if !fields.contains_key("model") {
            let url = format!("{origin}/v1/models");
            let models: Value = serde_json::from_reader(body(agent.get(&url).call(), &url)?)
                .with_context(|| format!("{url} did not answer with JSON"))?;
            let name = models.pointer("/data/0/id").with_context(|| format!("{url} lists no model"))?;
            fields.insert("model".into(), name.clone());
        }
        Ok(Self { agent, origin: origin.into(), fields })
    }

    /// Posts a finished body, and leaves the whole reply unparsed.
    pub fn exchange(&self, path: &str, request: &str) -> Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.send(path, request)?.read_to_end(&mut reply).context("the reply broke off")?;
        Ok(reply)
    }

    fn post(&self, path: &str, mut request: Value) -> Result<impl BufRead + use<>> {
        for (name, value) in &self.fields {
            request[name] = value.clone();
        }
        self.send(path, &request.to_string())
    }

    fn send(&self, path: &str, request: &str) -> Result<impl BufRead + use<>> {
        let url = format!("{}{path}", self.origin);
        body(self.agent.post(&url).content_type("application/json").send(request), &url)
    }
}

impl Client for HttpClient {
    fn complete(&mut self, request: &Completion<'_>) -> Result<Reply> {
        let mut fields = json!({
            "max_tokens": request.tokens,
            "temperature": request.temperature(),
            "top_k": TOP_K,
            "top_p": TOP_P,
            "min_p": 0.0,
            "seed": request.seed,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if request.prompt_logprobs {
            fields["echo"] = true.into();
            fields["logprobs"] = 1.into();
        }
        if let Some(schema) = request.schema {
            fields["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}});
        }
        let path = if request.chat {
            fields["messages"] = json!([{"role": "user", "content": content(request)}]);
            "/v1/chat/completions"
        } else {
            fields["prompt"] = request.prompt.into();
            "/v1/completions"
        };
        let mut stream = Stream::start();
        read_events(self.post(path, fields)?, &mut stream)?;
        stream.finish(request)
    }

    fn score(&mut self, query: &str, items: &[String]) -> Result<Reply> {
        #[derive(Deserialize)]
        struct Scores {
            scores: Vec<IgnoredAny>,
            usage: Usage,
        }
        let start = Instant::now();
        let body = self.post("/v1/score", json!({"query": query, "items": items, "label_token_ids": LABELS}))?;
        let reply: Scores = serde_json::from_reader(body).context("/v1/score did not answer in SGLang's form")?;
        Reply::scored(start, items.len(), reply.scores.len(), reply.usage.prompt_tokens)
    }
}

fn content(request: &Completion<'_>) -> Value {
    let Some(picture) = request.picture else { return request.prompt.into() };
    let url = format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(picture));
    json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": request.prompt}])
}

fn body(response: Result<Response<Body>, ureq::Error>, url: &str) -> Result<impl BufRead + use<>> {
    let (head, body) = response.with_context(|| format!("no answer from {url}"))?.into_parts();
    let reader = body.into_reader();
    if !head.status.is_success() {
        let mut message = Vec::new();
        reader.take(500).read_to_end(&mut message)?;
        bail!("{url} answered {}: {:?}", head.status, String::from_utf8_lossy(&message));
    }
    Ok(BufReader::new(reader))
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    text: Option<Cow<'a, str>>,
    delta: Option<Delta>,
    logprobs: Option<Logprobs>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<String>,
}

#[derive(Deserialize)]
struct Logprobs {
    #[serde(default)]
    token_logprobs: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
    #[serde(default)]
    completion_tokens: usize,
}

fn read_events(body: impl BufRead, stream: &mut Stream) -> Result<()> {
    for line in body.lines() {
        let line = line.context("the stream broke off")?;
        let Some(data) = line.strip_prefix("data:").filter(|data| data.trim_start().starts_with('{')) else { continue };
        let chunk: Chunk = serde_json::from_str(data).with_context(|| format!("cannot read the event {data:?}"))?;
        if let Some(error) = chunk.error {
            bail!("the stream ended with an error: {error}");
        }
        for choice in chunk.choices.unwrap_or_default() {
            stream.push(&choice.text.or_else(|| Some(choice.delta?.content?.into())).unwrap_or_default());
            stream.logprobs += choice.logprobs.map_or(0, |logprobs| logprobs.token_logprobs.len());
        }
        stream.usage = chunk.usage.map(|usage| (usage.prompt_tokens, usage.completion_tokens)).or(stream.usage);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = ": keepalive\r\n\r\ndata: {\"choices\":[{\"text\":\"a\\n\"}],\"usage\":null}\r\n\r\n\
                        data:{\"choices\":[{\"text\":null},{\"text\":\"é\"}]}\n\n";
    const USAGE: &str =
        "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":2}}\n\ndata: [DONE]\n";

    fn reply(events: &[&str], tokens: usize, prompt_logprobs: bool) -> Result<Reply> {
        let mut stream = Stream::start();
        read_events(events.concat().as_bytes(), &mut stream)?;
        stream.finish(&Completion { tokens, prompt_logprobs, ..Completion::default() })
    }

    #[test]
    fn joins_text_and_reads_usage() {
        let reply = reply(&[TEXT, USAGE], 2, false).unwrap();
        assert_eq!((reply.text.as_str(), reply.prompt_tokens, reply.output_tokens), ("a\né", 5, 2));
    }

    #[test]
    fn joins_the_deltas_of_a_chat() {
        let events = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":null}}]}\n\n\
                      data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}},{\"delta\":{}}]}\n\n";
        assert_eq!(reply(&[events, USAGE], 2, false).unwrap().text, "Hi");
    }

    #[test]
    fn a_server_that_did_less_than_asked_gets_no_figure() {
        let error = "data: {\"error\":{\"message\":\"out of memory\"}}\n";
        for (result, cause) in [
            (reply(&[TEXT], 2, false), "without a usage count"),
            (reply(&[TEXT, USAGE], 3, false), "generated 2"),
            (reply(&[TEXT, USAGE], 2, true), "logprobs of 5 prompt tokens"),
            (reply(&[TEXT, error, USAGE], 2, false), "out of memory"),
        ] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
