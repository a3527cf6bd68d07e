//! Requests that are written before the clock starts, sent at once, and read after it stops.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::TryStreamExt;
use russet_service::{Params, Prompt, Request, ScoreRequest, Service, Usage};
use tokio::runtime::Handle;

use super::wire::{self, Api};
use crate::client::{Client, LABELS};
use crate::grpc::{self, GrpcClient};
use crate::http::HttpClient;

/// Before each run, so that it finds the server at rest, whatever came before.
const PAUSE: Duration = Duration::from_millis(15);

/// What one client asks, in no interface's spelling.
#[derive(Clone, Debug)]
pub enum Call {
    Generate { prompt: Prompt, params: Box<Params>, stream: bool },
    Score { query: String, items: Vec<String> },
}

/// Tokens, as the server counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub prompt: usize,
    pub output: usize,
}

/// A way to a model.
pub enum Route<'a> {
    Http(HttpClient, Api),
    Grpc(Box<dyn Fn() -> Result<GrpcClient> + 'a>),
    Library(Service, Handle),
}

enum Answer {
    Unread(Vec<u8>),
    Counted(Counts),
}

type Exchange = Box<dyn FnOnce() -> Result<Answer> + Send>;

impl Route<'_> {
    /// Makes each call from a client of its own. Returns the seconds until the last reply ended, and all their tokens.
    pub fn time(&self, calls: Vec<Call>) -> Result<(f64, Counts)> {
        let exchanges = calls.into_iter().map(|call| self.prepare(call)).collect::<Result<Vec<_>>>()?;
        thread::sleep(PAUSE);
        let gate = &Barrier::new(exchanges.len());
        let run = |exchange: Exchange| {
            gate.wait();
            (Instant::now(), exchange(), Instant::now())
        };
        let results: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = exchanges.into_iter().map(|exchange| scope.spawn(move || run(exchange))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a client panicked")).collect()
        });
        let span = results.iter().map(|result| result.0).min().zip(results.iter().map(|result| result.2).max());
        let mut total = Counts::default();
        for (_, answer, _) in results {
            let counts = match answer? {
                Answer::Unread(body) => wire::counts(&body)?,
                Answer::Counted(counts) => counts,
            };
            total = Counts { prompt: total.prompt + counts.prompt, output: total.output + counts.output };
        }
        Ok((span.map_or(0.0, |(start, end)| (end - start).as_secs_f64()), total))
    }

    fn prepare(&self, call: Call) -> Result<Exchange> {
        Ok(match self {
            Self::Http(client, api) => {
                let ((path, body), client) = (wire::request(*api, &call)?, client.clone());
                let body = body.to_string();
                Box::new(move || client.exchange(path, &body).map(Answer::Unread))
            }
            Self::Grpc(connect) => {
                let mut client = connect()?;
                let counted = |(prompt, output)| Answer::Counted(Counts { prompt, output });
                match call {
                    Call::Generate { prompt, params, stream } => {
                        let message = grpc::generate_request(prompt, *params);
                        Box::new(move || client.generate(message, stream).map(counted))
                    }
                    Call::Score { query, items } => {
                        Box::new(move || client.score(&query, &items).map(|reply| counted((reply.prompt_tokens, 0))))
                    }
                }
            }
            Self::Library(service, runtime) => {
                let (service, runtime) = (service.clone(), runtime.clone());
                Box::new(move || {
                    let usage = runtime.block_on(in_process(&service, call))?;
                    Ok(Answer::Counted(Counts { prompt: usage.prompt_tokens, output: usage.completion_tokens }))
                })
            }
        })
    }
}

async fn in_process(service: &Service, call: Call) -> Result<Usage> {
    match call {
        Call::Generate { prompt, params, .. } => {
            let mut generation = service.generate(Request::new(prompt, *params)).await?;
            while generation.try_next().await?.is_some() {}
            Ok(generation.usage())
        }
        Call::Score { query, items } => {
            let (query, items) = (Some(Prompt::Text(query)), items.into_iter().map(Prompt::Text).collect());
            let request =
                ScoreRequest { query, items, label_token_ids: vec![LABELS.into()], ..ScoreRequest::default() };
            Ok(service.score(request).await?.usage)
        }
    }
}
