//! The server, in a process of its own so that its memory can be measured. That process is this test, started again.

use std::fmt;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::{Child, ChildStdout, Command, Stdio};

use russet_config::{Options, Settings, Speculation};
use russet_kernels::Encoder;
use russet_service::Service;
use russet_tests::faults::{Fault, Faults};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessesToUpdate, System};

pub const SEQUENCES: usize = 16;
pub const QUEUED: usize = 24;

const ROLE: &str = "SOAK_SERVER";
/// Sets the server's replies apart from what the test harness prints.
const MARK: &str = "reply: ";
const INJECT: &str = "inject";

/// What a server process is to be.
#[derive(Deserialize, Serialize)]
pub struct Role {
    pub model: String,
    /// Without this it is the server for solo runs, which has no prefix cache and no drafts.
    pub small_cache_mb: Option<NonZeroUsize>,
}

/// The server's counters and memory.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Status {
    pub injected: usize,
    pub preemptions: usize,
    pub pauses: usize,
    pub cache_hits: usize,
    pub accepted_drafts: usize,
    pub generated_tokens: usize,
    /// Running, waiting or paused.
    pub sequences: usize,
    pub used_bytes: usize,
    pub peak_bytes: usize,
    pub heap_bytes: usize,
    pub resident_bytes: usize,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tokens, heap, resident) = (self.generated_tokens, self.heap_bytes >> 10, self.resident_bytes >> 10);
        write!(formatter, "{heap} KiB of heap and {resident} KiB resident after {tokens} tokens")
    }
}

impl Role {
    pub fn of_this_process() -> Option<Self> {
        std::env::var(ROLE).ok().map(|role| serde_json::from_str(&role).unwrap())
    }

    /// Serves, and answers each line of standard input with a [`Status`], until that input ends.
    pub fn serve<B: Encoder>(self, make_backend: fn() -> russet_kernels::Result<B>) {
        let is_solo = self.small_cache_mb.is_none();
        let options = Options {
            model: self.model,
            cache_memory_mb: self.small_cache_mb,
            max_num_seqs: SEQUENCES.try_into().unwrap(),
            max_queued_seqs: QUEUED.try_into().unwrap(),
            prefill_step_size: NonZeroUsize::new(128),
            disable_prefix_cache: is_solo,
            speculation: if is_solo { Speculation::Off } else { Speculation::Auto },
            ..Options::default()
        };
        let (settings, faults) = (Settings::new(options).unwrap(), Faults::default());
        let controls = faults.clone();
        let service = Service::start_on(&settings, move || Ok(controls.wrap(make_backend()?))).unwrap();
        let served = service.clone();
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
                reply(&listener.local_addr().unwrap());
                russet_server::serve(listener, served, &settings, std::future::pending()).await.unwrap();
            })
        });
        let mut system = System::new();
        for line in std::io::stdin().lines() {
            if line.unwrap() == INJECT {
                faults.fail_next(Fault::ALL[faults.injected() % Fault::ALL.len()]);
            }
            service.health().expect("no single fault stops the engine");
            reply(&status(&service, &faults, &mut system));
        }
    }
}

fn reply(value: &impl Serialize) {
    println!("{MARK}{}", serde_json::to_string(value).unwrap());
}

fn status(service: &Service, faults: &Faults, system: &mut System) -> Status {
    let (counters, heap, id) = (service.counters(), crate::ALLOCATOR.stats(), sysinfo::get_current_pid().unwrap());
    system.refresh_processes(ProcessesToUpdate::Some(&[id]), true);
    Status {
        injected: faults.injected(),
        preemptions: counters.preemptions as usize,
        pauses: counters.pauses as usize,
        cache_hits: counters.cache_hits as usize,
        accepted_drafts: (counters.grammar.accepted + counters.lookup.accepted + counters.mtp.accepted) as usize,
        generated_tokens: counters.generated_tokens as usize,
        sequences: counters.running + counters.waiting + counters.paused,
        used_bytes: counters.used_bytes,
        peak_bytes: counters.peak_bytes,
        heap_bytes: heap.bytes_allocated.saturating_sub(heap.bytes_deallocated),
        resident_bytes: system.process(id).unwrap().memory() as usize,
    }
}

/// A server process. It ends when this is dropped.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Server {
    /// Starts the test whose name has `backend` in it, in `role`.
    pub fn start(backend: &str, role: &Role) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([backend, "--nocapture"]).env(ROLE, serde_json::to_string(role).unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { address: next_reply(&mut output), child, output }
    }

    pub fn status(&mut self) -> Status {
        self.send("status")
    }

    /// Has the next step fail, each time in another way.
    pub fn inject(&mut self) {
        self.send(INJECT);
    }

    fn send(&mut self, line: &str) -> Status {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        next_reply(&mut self.output)
    }
}

fn next_reply<T: DeserializeOwned>(output: &mut Lines<BufReader<ChildStdout>>) -> T {
    let parse = |line: String| Some(serde_json::from_str(line.split_once(MARK)?.1).unwrap());
    output.map(Result::unwrap).find_map(parse).expect("the server has ended")
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
