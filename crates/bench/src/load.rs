//! Runs a workload's clients against a server, and sums up their replies.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use fastrand::Rng;
use serde::Serialize;

use crate::client::{Client, Completion, Reply};
use crate::picture::QUESTIONS;
use crate::workload::{Ask, Input, Name, SCORE_ITEM_TOKENS, SCORE_ITEMS, Workload, words};
use crate::{edit, median, picture};

/// One line of output.
#[derive(Debug, PartialEq, Serialize)]
pub struct Report {
    workload: Name,
    /// Output tokens over wall time; prompt tokens, for a workload that only reads.
    tokens_per_s: f64,
    seconds: f64,
    /// The median request's wait for its first text; with pictures, among the first questions.
    first_token_s: f64,
    /// The median request's rate after that.
    #[serde(skip_serializing_if = "Option::is_none")]
    stream_tokens_per_s: Option<f64>,
    /// The median wait among the later questions about a picture.
    #[serde(skip_serializing_if = "Option::is_none")]
    follow_up_s: Option<f64>,
    /// How much of the least faithful edit is copied from its prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    copied_share: Option<f64>,
    clients: usize,
    requests: usize,
    prompt_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    distinct_prompt_tokens: Option<usize>,
    output_tokens: usize,
}

/// Runs all clients at once, each on a thread. Prompts depend only on the workload and `seed`.
pub fn run<C: Client + Send>(work: &Workload, seed: u64, connect: impl Fn() -> Result<C>) -> Result<Report> {
    let mut hasher = DefaultHasher::new();
    (work.name, work.clients, seed).hash(&mut hasher);
    let mut random = Rng::with_seed(hasher.finish());
    let shared = &words(&mut random, work.shared);
    let prepare = |_| {
        let picture = (work.input == Input::Picture).then(|| picture::jpeg(picture::PHOTO, &mut random));
        Ok((connect()?, picture, random.fork()))
    };
    let clients = (0..work.clients).map(prepare).collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    let replies = thread::scope(|scope| {
        let spawn = |(client, picture, random)| scope.spawn(move || converse(client, work, shared, picture, random));
        let threads: Vec<_> = clients.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a client panicked")).collect::<Result<Vec<_>>>()
    })?;
    Ok(report(work, &replies.concat(), start.elapsed().as_secs_f64()))
}

fn converse(
    mut client: impl Client,
    work: &Workload,
    shared: &str,
    picture: Option<Vec<u8>>,
    mut random: Rng,
) -> Result<Vec<Reply>> {
    let mut context = shared.to_owned();
    let (mut replies, schema) = (Vec::new(), work.schema());
    for turn in 0..work.turns {
        let (prompt, chat) = match work.input {
            Input::Words(count) => (context.clone() + &words(&mut random, count), false),
            Input::Edit => (edit::request(&mut random), true),
            Input::Picture => (QUESTIONS[turn % QUESTIONS.len()].into(), true),
        };
        let (picture, seed) = (picture.as_deref(), random.u32(..1 << 31));
        let request = Completion {
            prompt: &prompt,
            chat,
            picture,
            tokens: 1,
            seed,
            prompt_logprobs: false,
            schema: schema.as_ref(),
        };
        let mut reply = match work.ask {
            Ask::Tokens(tokens) => client.complete(&Completion { tokens, ..request }),
            Ask::PromptLogprobs => client.complete(&Completion { prompt_logprobs: true, ..request }),
            Ask::Scores => {
                let items: Vec<_> = (0..SCORE_ITEMS).map(|_| words(&mut random, SCORE_ITEM_TOKENS)).collect();
                client.score(&prompt, &items)
            }
        }?;
        reply.copied = (work.input == Input::Edit).then(|| edit::copied_share(&prompt, &reply.text));
        if work.history {
            context = prompt + &reply.text;
        }
        replies.push(reply);
    }
    Ok(replies)
}

/// `replies` holds one client's turns after another's.
fn report(work: &Workload, replies: &[Reply], seconds: f64) -> Report {
    let round = |value: f64| (value * 1e3).round() / 1e3;
    let prompt_tokens = replies.iter().map(|reply| reply.prompt_tokens).sum();
    let output_tokens = replies.iter().map(|reply| reply.output_tokens).sum();
    let tokens = if work.generates() { output_tokens } else { prompt_tokens };
    let stream_rate = |reply: &Reply| (reply.output_tokens - 1) as f64 / (reply.total - reply.first).max(1e-9);
    let is_follow_up = |index: usize| work.input == Input::Picture && !index.is_multiple_of(work.turns);
    let wait = |follow_up| {
        let chosen = replies.iter().enumerate().filter(|&(index, _)| is_follow_up(index) == follow_up);
        round(median(chosen.map(|(_, reply)| reply.first)))
    };
    Report {
        workload: work.name,
        tokens_per_s: round(tokens as f64 / seconds),
        seconds: round(seconds),
        first_token_s: wait(false),
        stream_tokens_per_s: work.generates().then(|| round(median(replies.iter().map(stream_rate)))),
        follow_up_s: (work.input == Input::Picture).then(|| wait(true)),
        copied_share: replies.iter().filter_map(|reply| reply.copied).reduce(f64::min).map(round),
        clients: work.clients,
        requests: replies.len(),
        prompt_tokens,
        distinct_prompt_tokens: work.distinct_prompt_tokens(),
        output_tokens,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    use super::*;

    /// Notes each prompt or its picture, and counts a word as a token.
    struct Recorder<'a>(&'a Mutex<BTreeSet<String>>);

    impl Client for Recorder<'_> {
        fn complete(&mut self, request: &Completion<'_>) -> Result<Reply> {
            let picture = request.picture.map(|file| format!("{file:?}"));
            self.0.lock().unwrap().insert(picture.unwrap_or(request.prompt.into()));
            let (text, prompt_tokens) = (" out".repeat(request.tokens), request.prompt.split_whitespace().count());
            Ok(Reply { text, prompt_tokens, output_tokens: request.tokens, first: 1.0, total: 2.0, copied: None })
        }

        fn score(&mut self, query: &str, items: &[String]) -> Result<Reply> {
            let prompt_tokens = items.iter().map(|item| format!("{query}{item}").split_whitespace().count()).sum();
            Ok(Reply { prompt_tokens, ..Reply::default() })
        }
    }

    fn record(name: Name, seed: u64) -> (Report, BTreeSet<String>) {
        let prompts = Mutex::default();
        let report = run(&Workload::named(name), seed, || Ok(Recorder(&prompts))).unwrap();
        (report, prompts.into_inner().unwrap())
    }

    #[test]
    fn workloads_send_the_stated_requests() {
        for (name, expected) in [
            (Name::Single, (2, 64, 64, 256)),
            (Name::Prefill, (2, 1024, 1024, 2)),
            (Name::Long, (1, 4096, 4096, 64)),
            (Name::Burst, (10, 80, 80, 1000)),
            (Name::Serve, (16, 4096, 4096, 2048)),
            (Name::Agents, (24, 8 * (1584 + 1664 + 1744), 1536 + 24 * 48, 768)),
            (Name::Score, (1, 64 * 520, 1024, 0)),
            (Name::ScorePrefill, (1, 1024, 1024, 1)),
        ] {
            let (r, _) = record(name, 1);
            assert_eq!(
                (r.requests, r.prompt_tokens, r.distinct_prompt_tokens.unwrap(), r.output_tokens),
                expected,
                "{name:?}"
            );
        }
    }

    #[test]
    fn agents_share_a_prefix_and_differ_after_it() {
        let (_, prompts) = record(Name::Agents, 1);
        let openings = |count| {
            let opening = |prompt: &String| prompt.split_whitespace().take(count).collect::<String>();
            prompts.iter().map(opening).collect::<BTreeSet<_>>().len()
        };
        assert_eq!((openings(1536), openings(1584), prompts.len()), (1, 8, 24));
    }

    #[test]
    fn a_seed_repeats_its_prompts_and_nothing_else_does() {
        let prompts = record(Name::Prefill, 1).1;
        assert_eq!(prompts, record(Name::Prefill, 1).1);
        assert!(prompts.is_disjoint(&record(Name::Prefill, 2).1));
        assert!(prompts.is_disjoint(&record(Name::PromptLogprobs, 1).1));
    }

    #[test]
    fn both_questions_are_about_one_new_picture() {
        let (report, pictures) = record(Name::Vision, 1);
        assert_eq!((report.requests, pictures.len()), (2, 1));
        assert!(pictures.is_disjoint(&record(Name::Vision, 2).1));
    }

    #[test]
    fn second_questions_are_timed_apart() {
        let replies = [8.0, 0.25, 6.0, 0.75].map(|first| Reply { first, ..Reply::default() });
        let vision = report(&Workload { clients: 2, ..Workload::named(Name::Vision) }, &replies, 9.0);
        assert_eq!((vision.first_token_s, vision.follow_up_s), (7.0, Some(0.5)));
    }

    #[test]
    fn rates_leave_out_the_wait_for_the_first_token() {
        let reply = |first, total| Reply { prompt_tokens: 30, output_tokens: 11, first, total, ..Reply::default() };
        let replies = [reply(1.0, 2.0), reply(2.0, 2.5)];
        let single = report(&Workload::named(Name::Single), &replies, 4.0);
        assert_eq!((single.tokens_per_s, single.first_token_s, single.stream_tokens_per_s), (5.5, 1.5, Some(15.0)));
        let prefill = report(&Workload::named(Name::Prefill), &replies, 4.0);
        assert_eq!((prefill.tokens_per_s, prefill.stream_tokens_per_s), (15.0, None));
    }
}
