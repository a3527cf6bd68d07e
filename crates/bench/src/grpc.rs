//! A client of Russet's gRPC service, which sends what the HTTP client sends.

use std::time::Instant;

use anyhow::{Context, Result};
use russet_grpc::proto::generate_event::Kind;
use russet_grpc::proto::{self, GenerateRequest, ScoreRequest, TokenIds, image, params, part};
use russet_grpc::tonic::Request;
use russet_service::{Constraint, Content, Conversation, ImageSource, Params, Part, Prompt, ToolChoice};
use tokio::runtime::{Builder, Runtime};

use crate::client::{Client, Completion, LABELS, Reply, Stream, TIMEOUT};
use crate::workload::{TOP_K, TOP_P};

const NO_USAGE: &str = "the reply has no usage count";

/// Like the HTTP client, it works on its caller's thread alone, and connects anew for each request.
pub struct GrpcClient {
    runtime: Runtime,
    origin: String,
    api_key: Option<String>,
}

impl GrpcClient {
    pub fn new(origin: &str, api_key: Option<&str>) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { runtime, origin: origin.into(), api_key: api_key.map(Into::into) })
    }

    /// Waits for the end of a reply, and returns its prompt and output tokens.
    pub fn generate(&self, message: GenerateRequest, stream: bool) -> Result<(usize, usize)> {
        self.runtime.block_on(async {
            let mut client = self.connect().await?;
            if !stream {
                return client.generate(limited(message)).await?.into_inner().usage.map(counts).context(NO_USAGE);
            }
            let (mut events, mut total) = (client.generate_stream(limited(message)).await?.into_inner(), (0, 0));
            while let Some(event) = events.message().await? {
                if let Some(Kind::Finish(finish)) = event.kind {
                    let (prompt, output) = finish.usage.map(counts).context(NO_USAGE)?;
                    total = (prompt, total.1 + output);
                }
            }
            Ok(total)
        })
    }

    async fn connect(&self) -> Result<russet_grpc::Client> {
        let client = russet_grpc::connect_with_key(&self.origin, self.api_key.as_deref()).await;
        client.with_context(|| format!("no answer from {}", self.origin))
    }
}

impl Client for GrpcClient {
    fn complete(&mut self, request: &Completion<'_>) -> Result<Reply> {
        let alternatives = request.prompt_logprobs.then_some(1);
        let params = Params {
            max_tokens: Some(request.tokens as i64),
            temperature: Some(request.temperature()),
            top_k: Some(TOP_K.into()),
            top_p: Some(TOP_P),
            min_p: Some(0.0),
            seed: Some(request.seed.into()),
            ignore_eos: true,
            echo: request.prompt_logprobs,
            logprobs: alternatives,
            prompt_logprobs: alternatives,
            constraint: request.schema.map(|schema| Constraint::JsonSchema(schema.clone())),
            ..Params::default()
        };
        let message = limited(generate_request(request.prompt(), params));
        self.runtime.block_on(async {
            let mut stream = Stream::start();
            let mut events = self.connect().await?.generate_stream(message).await?.into_inner();
            while let Some(event) = events.message().await? {
                match event.kind {
                    Some(Kind::Prompt(passage) | Kind::Delta(passage)) => {
                        stream.push(&passage.text);
                        stream.logprobs += passage.tokens.iter().filter(|token| token.logprobs.is_some()).count();
                    }
                    Some(Kind::Finish(finish)) => stream.usage = finish.usage.map(counts),
                    Some(Kind::Reasoning(text) | Kind::Arguments(text)) => stream.push(&text),
                    Some(Kind::Progress(_) | Kind::ToolCall(_)) | None => {}
                }
            }
            stream.finish(request)
        })
    }

    fn score(&mut self, query: &str, items: &[String]) -> Result<Reply> {
        let message = limited(ScoreRequest {
            query: Some(query.into()),
            items: items.iter().map(|item| item.as_str().into()).collect(),
            label_token_ids: vec![TokenIds { ids: LABELS.into() }],
            ..ScoreRequest::default()
        });
        self.runtime.block_on(async {
            let start = Instant::now();
            let reply = self.connect().await?.score(message).await?.into_inner();
            let usage = reply.usage.context(NO_USAGE)?;
            Reply::scored(start, items.len(), reply.items.len(), usage.prompt_tokens as usize)
        })
    }
}

/// The message for what the benchmarks ask.
pub fn generate_request(prompt: Prompt, params: Params) -> GenerateRequest {
    let count = |count: Option<i64>| count.map(|count| count as u32);
    let constraint = params.constraint.and_then(|constraint| match constraint {
        Constraint::JsonSchema(schema) => Some(params::Constraint::JsonSchema(schema.to_string())),
        Constraint::Regex(pattern) => Some(params::Constraint::Regex(pattern)),
        Constraint::Grammar(source) => Some(params::Constraint::Grammar(source)),
        Constraint::JsonObject | Constraint::Choice(_) => None,
    });
    let required = params::ToolChoice::ToolMode(proto::ToolMode::Required.into());
    let params = proto::Params {
        n: count(params.n),
        max_tokens: count(params.max_tokens),
        temperature: params.temperature,
        top_k: count(params.top_k),
        top_p: params.top_p,
        min_p: params.min_p,
        frequency_penalty: params.frequency_penalty,
        presence_penalty: params.presence_penalty,
        repetition_penalty: params.repetition_penalty,
        logit_bias: params.logit_bias.into_iter().collect(),
        seed: params.seed,
        stop: params.stop,
        ignore_eos: params.ignore_eos,
        logprobs: count(params.logprobs),
        prompt_logprobs: count(params.prompt_logprobs),
        prompt_logprobs_start: count(params.prompt_logprobs_start),
        echo: params.echo,
        constraint,
        tool_choice: (params.tool_choice == ToolChoice::Required).then_some(required),
        cache_salt: params.cache_salt,
        ..proto::Params::default()
    };
    let prompt = match prompt {
        Prompt::Text(text) => text.into(),
        Prompt::Chat(conversation) => chat(conversation).into(),
        Prompt::Tokens(_) | Prompt::WithImages(..) => proto::Prompt::default(),
    };
    GenerateRequest { prompts: vec![prompt], params: Some(params) }
}

fn chat(conversation: Conversation) -> proto::Chat {
    let image = |source| part::Kind::Image(proto::Image { source: Some(source) });
    let part = |part| proto::Part {
        kind: Some(match part {
            Part::Text(text) => part::Kind::Text(text),
            Part::Image(ImageSource::File(file)) => image(image::Source::Data(file.to_vec())),
            Part::Image(ImageSource::Url(url)) => image(image::Source::Url(url.to_string())),
        }),
    };
    let messages = conversation.messages.into_iter().map(|message| {
        let (content, parts) = match message.content {
            Content::Text(text) => (text, Vec::new()),
            Content::Parts(parts) => (String::new(), parts.into_iter().map(part).collect()),
        };
        proto::Message { role: message.role.name().into(), content, parts, ..proto::Message::default() }
    });
    let tools = conversation.tools.into_iter().map(|tool| proto::Tool {
        name: tool.name,
        description: tool.description,
        parameters: tool.parameters.map(|schema| schema.to_string()).unwrap_or_default(),
        strict: tool.strict,
    });
    proto::Chat {
        messages: messages.collect(),
        tools: tools.collect(),
        reasoning_effort: conversation.reasoning_effort.map(|effort| effort.name().into()),
        ..proto::Chat::default()
    }
}

fn counts(usage: proto::Usage) -> (usize, usize) {
    (usage.prompt_tokens as usize, usage.completion_tokens as usize)
}

fn limited<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(TIMEOUT);
    request
}
