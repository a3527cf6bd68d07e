//! Questions over gRPC.

use std::net::SocketAddr;

use russet_grpc::proto::generate_event::Kind;
use russet_grpc::proto::inference_client::InferenceClient;
use russet_grpc::proto::params::Constraint;
use russet_grpc::proto::{Finish, GenerateRequest, Params, Passage};
use russet_grpc::tonic::transport::{Channel, Endpoint};
use russet_grpc::tonic::{Code, Status};
use tokio::runtime::Handle;

use crate::client::{Manner, Miss};
use crate::question::{Answer, Question};

pub struct Connection {
    client: InferenceClient<Channel>,
    runtime: Handle,
}

impl Connection {
    pub fn new(address: SocketAddr, runtime: &Handle) -> Self {
        let _within = runtime.enter();
        // With a small window, the server soon feels a reader that has stopped.
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap().initial_stream_window_size(1 << 16);
        let client = InferenceClient::new(endpoint.connect_lazy()).max_decoding_message_size(usize::MAX);
        Self { client, runtime: runtime.clone() }
    }

    pub fn ask(&mut self, question: &Question, manner: Manner) -> Result<Answer, Miss> {
        let miss = |status: Status| match status.code() {
            Code::ResourceExhausted => Miss::Busy,
            Code::Internal => Miss::Failed(status.message().into()),
            _ => panic!("{question:?} got {status}"),
        };
        let (client, mut answer) = (&mut self.client, Answer::empty(question));
        let call = async {
            if !question.stream {
                let reply = client.generate(request(question)).await.map_err(miss)?.into_inner();
                for (index, choice) in reply.choices.into_iter().enumerate() {
                    append(&mut answer, index, choice.output.unwrap_or_default());
                    end(&mut answer, index, choice.finish.unwrap());
                }
                return Ok(answer);
            }
            let mut events = client.generate_stream(request(question)).await.map_err(miss)?.into_inner();
            for index in 0.. {
                manner.before_event(index)?;
                let Some(event) = events.message().await.map_err(miss)? else { break };
                match event.kind {
                    Some(Kind::Delta(delta)) => append(&mut answer, event.choice as usize, delta),
                    Some(Kind::Finish(finish)) => end(&mut answer, event.choice as usize, finish),
                    _ => {}
                }
            }
            Ok(answer)
        };
        let limited = self.runtime.block_on(async { tokio::time::timeout(manner.time_limit(question), call).await });
        limited.map_err(|_| manner.timed_out(question))?
    }
}

fn request(question: &Question) -> GenerateRequest {
    let params = Params {
        n: Some(question.n as u32),
        max_tokens: Some(question.max_tokens as u32),
        temperature: Some(question.temperature),
        seed: Some(question.seed),
        logprobs: question.logprobs.map(|count| count as u32),
        stop: question.stop.into_iter().map(Into::into).collect(),
        allowed_token_ids: question.allowed_tokens.clone(),
        constraint: question.schema().map(Constraint::JsonSchema),
        cache_salt: question.cache_salt(),
        ..Params::default()
    };
    GenerateRequest { prompts: vec![question.prompt().into()], params: Some(params) }
}

fn append(answer: &mut Answer, index: usize, passage: Passage) {
    let choice = &mut answer.choices[index];
    choice.text += &passage.text;
    choice.tokens += passage.tokens.len();
    let scored = passage.tokens.into_iter().filter_map(|token| token.logprobs?.actual);
    choice.logprobs.extend(scored.map(|actual| f64::from(actual.logprob)));
}

fn end(answer: &mut Answer, index: usize, finish: Finish) {
    answer.choices[index].finish = Some(format!("{:?}", finish.reason()).to_lowercase());
    if index == 0 {
        answer.cached_tokens = finish.usage.unwrap().cached_tokens as usize;
    }
}
