//! A server in this process, on a loopback port, and a plain HTTP client for it.

use std::future::pending;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use russet_config::{Backend, Options, Settings, Speculation};
use russet_engine::Counters;
use russet_service::Service;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use russet_tests::faults::Faults;
use russet_tests::models;

/// A hang fails its test after this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// The size of a request that no test waits for.
pub const ENDLESS_CHOICES: u32 = 128;
pub const ENDLESS_TOKENS: u32 = 8000;

/// Stops when dropped.
pub struct Server {
    /// Where it listens.
    pub address: SocketAddr,
    /// What it serves, for its counters.
    pub service: Service,
    agent: ureq::Agent,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Options for one of [`models`] on one CPU thread, served under the name `served`.
pub fn options(model: &str) -> Options {
    Options {
        model: models::argument(model),
        served_model_name: Some("served".into()),
        backend: Backend::Cpu,
        threads: NonZeroUsize::new(1),
        cache_memory_mb: NonZeroUsize::new(128),
        // How much is drafted depends on the clock, and tests compare whole replies.
        speculation: Speculation::Off,
        ..Options::default()
    }
}

/// `base` with the fields of `extra` set.
pub fn with(base: &Value, extra: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    merged
}

impl Server {
    /// Serves [`models::TINY`].
    pub fn tiny() -> Self {
        Self::start(options(models::TINY))
    }

    /// Serves with `options`, but on a free port.
    pub fn start(options: Options) -> Self {
        Self::start_on(Builder::new_current_thread().enable_all().build().unwrap(), options)
    }

    /// The same on a given runtime.
    pub fn start_on(runtime: Runtime, options: Options) -> Self {
        let service = Service::start(&Settings::new(options).unwrap()).unwrap_or_else(|error| panic!("{error}"));
        Self::serve(runtime, service)
    }

    /// Serves with `options` on a backend that has `faults`.
    pub fn with_faults(faults: &Faults, options: Options) -> Self {
        let service = faults.start(&Settings::new(options).unwrap());
        Self::serve(Builder::new_current_thread().enable_all().build().unwrap(), service)
    }

    fn serve(runtime: Runtime, service: Service) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, served, (stop, stopped)) = (listener.local_addr().unwrap(), service.clone(), oneshot::channel());
        // A paused clock would skip to any idle limit at once.
        let settings = Settings::new(Options { idle_timeout: 0.0, ..Options::default() }).unwrap();
        let thread = std::thread::spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    result = russet_server::serve(listener.try_into().unwrap(), served, &settings, pending()) => result.unwrap(),
                    _ = stopped => {}
                }
            })
        });
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        Self { address, service, agent, running: Some((stop, thread)) }
    }

    /// The address of `path`.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// A gRPC client.
    pub async fn grpc(&self) -> russet_grpc::Client {
        russet_grpc::connect(self.url("")).await.unwrap()
    }

    /// The status and JSON body of a GET.
    pub fn get(&self, path: &str) -> (u16, Value) {
        read_json(self.agent.get(self.url(path)).call().unwrap())
    }

    /// The status and JSON body of a POST of any bytes, with no `Content-Type`.
    pub fn send(&self, path: &str, body: impl ureq::AsSendBody) -> (u16, Value) {
        read_json(self.reply(path, body))
    }

    /// The same before its body is read.
    pub fn reply(&self, path: &str, body: impl ureq::AsSendBody) -> ureq::http::Response<ureq::Body> {
        self.agent.post(self.url(path)).send(body).unwrap()
    }

    /// The reply to a request that must succeed.
    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.send(path, body.to_string());
        assert_eq!(status, 200, "{path} {body}: {reply}");
        reply
    }

    /// The events of a request that is sent with `"stream": true`. They must end with `[DONE]`.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let mut lines = self.lines(path, body);
        std::iter::from_fn(move || {
            let line = lines.next().expect("the stream should end with [DONE]");
            assert_eq!(lines.next().as_deref(), Some(""));
            let data = line.strip_prefix("data: ").expect("every event should be data");
            (data != "[DONE]").then(|| serde_json::from_str(data).unwrap())
        })
    }

    /// The same for a stream that names each event by its type, and has no `[DONE]`.
    #[track_caller]
    pub fn named_stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let mut lines = self.lines(path, body);
        std::iter::from_fn(move || {
            let name = lines.next()?;
            let event: Value = serde_json::from_str(lines.next().unwrap().strip_prefix("data: ").unwrap()).unwrap();
            assert_eq!(name.strip_prefix("event: ").expect("every event should be named"), event["type"]);
            assert_eq!(lines.next().as_deref(), Some(""));
            Some(event)
        })
    }

    #[track_caller]
    fn lines(&self, path: &str, body: &Value) -> impl Iterator<Item = String> + use<> {
        let mut reply = self.agent.post(self.url(path)).send(with(body, json!({"stream": true})).to_string()).unwrap();
        assert_eq!(reply.status(), 200, "{path} {body}: {:?}", reply.body_mut().read_to_string());
        assert_eq!(reply.headers()["content-type"], "text/event-stream");
        BufReader::new(reply.into_body().into_reader()).lines().map(Result::unwrap)
    }

    /// Checks that a request gets a 400 in OpenAI's shape that names `field`, and returns its message.
    #[track_caller]
    pub fn assert_refused(&self, path: &str, body: &Value, field: &str) -> String {
        let (status, reply) = self.send(path, body.to_string());
        let error = &reply["error"];
        assert_eq!((status, &error["param"]), (400, &json!(field)), "{path} {body}: {reply}");
        assert_eq!(error["type"], "invalid_request_error");
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(field), "{message}");
        message.into()
    }

    /// Waits until the engine's counters satisfy `reached`.
    #[track_caller]
    pub fn wait_until(&self, reached: impl Fn(Counters) -> bool) {
        let start = Instant::now();
        while !reached(self.service.counters()) {
            assert!(start.elapsed() < PATIENCE, "stuck at {:?}", self.service.counters());
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits until the engine is idle, and checks that it did not get there by finishing the endless requests.
    #[track_caller]
    pub fn assert_cancelled(&self) {
        self.wait_until(|counters| counters.running + counters.waiting == 0);
        assert!(self.service.counters().generated_tokens < u64::from(ENDLESS_CHOICES * ENDLESS_TOKENS / 2));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

/// A reply's status and JSON body.
pub fn read_json(reply: ureq::http::Response<ureq::Body>) -> (u16, Value) {
    assert_eq!(reply.headers()["content-type"], "application/json");
    (reply.status().as_u16(), serde_json::from_reader(BufReader::new(reply.into_body().into_reader())).unwrap())
}
