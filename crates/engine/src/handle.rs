//! The engine as other threads see it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;

use russet_kernels::Encoder;
use russet_sampling::{InvalidParam, Next};
use russet_scheduler::SequenceId;
use tokio::sync::watch;

use crate::guide::Follower;
use crate::images::{Decoded, Key, Keys};
use crate::outbox::Mailbox;
use crate::worker::Worker;
use crate::{Capabilities, Counters, EngineOptions, Events, Models, Request};

/// Why an engine did not start.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(pub(crate) String);

impl StartError {
    pub(crate) fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// Why no request of a submission was accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    /// A request can never be served.
    #[error(transparent)]
    Invalid(#[from] InvalidParam),
    /// There is no room now.
    #[error("the queue is full; try again shortly")]
    QueueFull,
    /// The engine's thread has ended.
    #[error("the engine has stopped")]
    Stopped,
}

/// A message to the engine's thread.
pub(crate) enum Command {
    Submit(Vec<Request>, Mailbox),
    Cancel(SequenceId),
    /// The reader of these requests is no longer behind.
    CaughtUp(Range<SequenceId>),
    Decoded(Key, Decoded),
    Followed(SequenceId, Follower, Result<Next, String>),
    Stop,
}

/// What the handle and the thread both touch.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// Requests that were accepted, and have neither ended nor been paused. This bounds the command channel too.
    pub(crate) live_requests: AtomicUsize,
    pub(crate) counters: Mutex<Counters>,
    pub(crate) image_keys: Mutex<Keys>,
}

/// A model running on a thread of its own. Dropping this fails the unfinished requests and waits for the thread.
#[derive(Debug)]
pub struct Engine {
    capabilities: Capabilities,
    commands: mpsc::Sender<Command>,
    shared: Arc<Shared>,
    next_id: AtomicU64,
    /// Closes when the thread stops serving.
    alive: watch::Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    /// Makes the backend and loads the models on a new thread, and blocks until it is ready to serve.
    pub fn spawn<B: Encoder>(
        make_backend: impl FnOnce() -> russet_kernels::Result<B> + Send + 'static,
        models: impl Into<Models>,
        options: EngineOptions,
    ) -> Result<Self, StartError> {
        let (commands, inbox) = mpsc::channel();
        let (ready, started) = mpsc::channel();
        let (life, alive) = watch::channel(());
        let shared = Arc::<Shared>::default();
        let thread = std::thread::Builder::new().name("russet-engine".into()).spawn({
            let (models, shared, commands) = (models.into(), Arc::clone(&shared), commands.clone());
            move || match crate::load::load(make_backend, models, &options) {
                Ok(loaded) => {
                    ready.send(Ok(loaded.capabilities.clone())).ok();
                    Worker::new(loaded, shared, commands, life).run(&inbox);
                }
                Err(error) => drop(ready.send(Err(error))),
            }
        });
        let thread = thread.map_err(|error| StartError(format!("cannot start the engine's thread: {error}")))?;
        let capabilities = started.recv().map_err(|_| StartError("loading the model panicked".into()))??;
        Ok(Self { capabilities, commands, shared, next_id: AtomicU64::new(0), alive, thread: Some(thread) })
    }

    /// What the model and backend can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The totals and the load as they are now.
    pub fn counters(&self) -> Counters {
        *self.shared.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether an image with this digest has been submitted lately, so that its pixels may not be needed again.
    pub fn has_seen(&self, digest: &[u8; 32]) -> bool {
        self.shared.image_keys.lock().unwrap_or_else(PoisonError::into_inner).contains(digest)
    }

    /// Whether a submission of even one request would now be refused for lack of room.
    pub fn is_full(&self) -> bool {
        self.shared.live_requests.load(Ordering::Acquire) >= self.capabilities.max_requests
    }

    /// Whether the thread still serves. A failed step ends it only if the backend then cannot run a single token.
    pub fn is_healthy(&self) -> bool {
        self.alive.has_changed().is_ok()
    }

    /// Waits until the engine is no longer [healthy](Self::is_healthy).
    pub async fn stopped(&self) {
        self.alive.clone().changed().await.ok();
    }

    /// Accepts all of `requests` or none, without blocking. A long prefix that they share is computed once.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Events, SubmitError> {
        let (count, limit) = (requests.len(), self.capabilities.max_requests);
        if count > limit {
            let problem = format!("makes {count} sequences, but this server holds at most {limit}; send fewer at once");
            return Err(InvalidParam { field: "prompt", problem }.into());
        }
        requests.iter().try_for_each(|request| request.check(&self.capabilities))?;
        if !self.is_healthy() {
            return Err(SubmitError::Stopped);
        }
        let admit = |live| (live + count <= limit).then_some(live + count);
        let admitted = self.shared.live_requests.fetch_update(Ordering::AcqRel, Ordering::Acquire, admit);
        admitted.map_err(|_| SubmitError::QueueFull)?;
        let first_id = self.next_id.fetch_add(count as u64, Ordering::Relaxed);
        let (mailbox, events) = Events::channel(first_id..first_id + count as u64, self.commands.clone());
        self.commands.send(Command::Submit(requests, mailbox)).map_err(|_| SubmitError::Stopped)?;
        Ok(events)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.commands.send(Command::Stop).ok();
        // A panic on the thread has been printed already.
        self.thread.take().map(JoinHandle::join);
    }
}
