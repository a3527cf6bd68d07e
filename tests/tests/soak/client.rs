//! Clients that retry, leave and dawdle, and what became of their requests.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use russet_tests::faults::INJECTED;
use tokio::runtime::{Builder, Runtime};

use crate::question::{Answer, Question, Route};
use crate::{PATIENCE, grpc, http};

/// How a client treats its reply.
#[derive(Clone, Copy, Debug)]
pub enum Manner {
    Patient,
    /// Stops reading for a while, once its stream has begun.
    Slow(Duration),
    /// Disconnects after this many events, or as many milliseconds if the reply is not streamed.
    Leaving(u64),
}

impl Manner {
    pub fn time_limit(self, question: &Question) -> Duration {
        match self {
            Self::Leaving(count) if !question.stream => Duration::from_millis(count),
            _ => PATIENCE,
        }
    }

    /// Called before each event of a stream, with the number that came before it.
    pub fn before_event(self, index: u64) -> Result<(), Miss> {
        match self {
            Self::Leaving(count) if index == count => return Err(Miss::Left),
            Self::Slow(pause) if index == 0 => std::thread::sleep(pause),
            _ => {}
        }
        Ok(())
    }

    /// What it means that the time limit has passed.
    pub fn timed_out(self, question: &Question) -> Miss {
        assert!(self.time_limit(question) < PATIENCE, "{question:?} hangs");
        Miss::Left
    }
}

/// The ways in which a request may go without an answer. Any other fails the test.
pub enum Miss {
    Busy,
    Left,
    /// The protocol's form of an internal error, with its message.
    Failed(String),
}

#[derive(Default)]
pub struct Tally {
    pub answers: Vec<(Question, Answer)>,
    pub slow_answers: usize,
    pub refusals: usize,
    pub disconnects: usize,
    /// By the number of a fault, how many requests of the load it failed.
    pub victims: BTreeMap<usize, usize>,
}

/// The clients of one server.
pub struct Crowd {
    /// How many faults have been ordered.
    pub faults: AtomicUsize,
    address: SocketAddr,
    runtime: Runtime,
    is_open: AtomicBool,
    next_seed: AtomicU64,
    tally: Mutex<Tally>,
}

/// Clients go on asking until this is dropped.
pub struct Open<'a>(&'a AtomicBool);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

enum Connection {
    Http(http::Connection),
    Grpc(grpc::Connection),
}

impl Crowd {
    pub fn new(address: SocketAddr) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (faults, is_open, next_seed, tally) = Default::default();
        Self { faults, address, runtime, is_open, next_seed, tally }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap()
    }

    pub fn open(&self) -> Open<'_> {
        self.is_open.store(true, SeqCst);
        Open(&self.is_open)
    }

    /// One client's share of a round.
    pub fn keep_asking(&self) {
        while self.is_open.load(SeqCst) {
            let seed = self.next_seed.fetch_add(1, SeqCst);
            let mut random = Rng::with_seed(!seed);
            let (question, manner) = match (Question::random(seed), random.u8(..)) {
                (_, 0) => (Question::flood(seed), Manner::Slow(Duration::from_secs(2))),
                (question, ..32) if question.stream => (question, Manner::Slow(Duration::from_millis(300))),
                (question, 32..64) => (question, Manner::Leaving(random.u64(1..30))),
                (question, _) => (question, Manner::Patient),
            };
            self.insist(question, manner, &mut random);
        }
    }

    /// Asks outside the load, and without retrying.
    pub fn ask_once(&self, question: &Question) -> Option<Answer> {
        self.ask(&mut self.connect(question), question, Manner::Patient).ok()
    }

    /// Retries for as long as the server is busy and the round lasts.
    fn insist(&self, question: Question, manner: Manner, random: &mut Rng) {
        let mut connection = self.connect(&question);
        while self.is_open.load(SeqCst) {
            match self.ask(&mut connection, &question, manner) {
                Ok(answer) => {
                    let mut tally = self.tally();
                    tally.slow_answers += usize::from(matches!(manner, Manner::Slow(_)));
                    return tally.answers.push((question, answer));
                }
                Err(Miss::Left) => return self.tally().disconnects += 1,
                Err(Miss::Failed(message)) => {
                    return *self.tally().victims.entry(fault_number(&message).unwrap()).or_default() += 1;
                }
                Err(Miss::Busy) => self.tally().refusals += 1,
            }
            // Sooner than the server asks, so that the queue stays full.
            std::thread::sleep(Duration::from_millis(random.u64(50..1000)));
        }
    }

    fn connect(&self, question: &Question) -> Connection {
        match question.route {
            Route::Grpc => Connection::Grpc(grpc::Connection::new(self.address, self.runtime.handle())),
            _ => Connection::Http(http::Connection::new(self.address)),
        }
    }

    /// Asserts that an answer is right, and that a failure comes from a fault that struck while the request was out.
    fn ask(&self, connection: &mut Connection, question: &Question, manner: Manner) -> Result<Answer, Miss> {
        let last_fault = self.faults.load(SeqCst);
        let result = match connection {
            Connection::Http(connection) => connection.ask(question, manner),
            Connection::Grpc(connection) => connection.ask(question, manner),
        };
        match &result {
            Ok(answer) => answer.check(question),
            Err(Miss::Failed(message)) => {
                let is_due = |number| (last_fault..=self.faults.load(SeqCst)).contains(&number);
                assert!(fault_number(message).is_some_and(is_due), "{question:?} failed: {message}");
            }
            Err(Miss::Busy | Miss::Left) => {}
        }
        result
    }
}

fn fault_number(message: &str) -> Option<usize> {
    message.split_once(INJECTED)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}
