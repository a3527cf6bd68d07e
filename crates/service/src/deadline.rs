//! What ends a request early: its time limit, or the end of a shutdown.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use russet_engine::{Event, Events};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::Error;
use crate::shutdown::Phase;

/// One of the engine's events, and when it was sent.
pub(crate) type Stamped = (Event, Instant);

/// Resolves to an error when a request's time is up.
///
/// It keeps the engine's events, and a task of its own drops them at that time. So the work stops even if nothing polls
/// the request, as when its client has stopped reading.
pub(crate) struct Deadline {
    slot: Arc<Mutex<Slot>>,
    task: JoinHandle<Error>,
}

enum Slot {
    Preparing,
    Admitted(Events),
    Expired,
}

impl Deadline {
    pub(crate) fn new(limit: Option<Duration>, mut phase: watch::Receiver<Phase>) -> Self {
        let slot = Arc::new(Mutex::new(Slot::Preparing));
        let (expiring, time) = (Arc::clone(&slot), limit.unwrap_or(Duration::MAX));
        let timer = tokio::time::sleep(time);
        let task = tokio::spawn(async move {
            let error = tokio::select! {
                () = timer, if limit.is_some() => Error::timeout(time),
                _ = phase.wait_for(|&phase| phase == Phase::Aborted) => {
                    Error::unavailable("the server shut down before the request finished; send it again")
                }
            };
            *lock(&expiring) = Slot::Expired;
            error
        });
        Self { slot, task }
    }

    /// Keeps the events of the admitted request, if there is time left.
    pub(crate) fn watch(&self, events: Events) {
        if let slot @ Slot::Preparing = &mut *lock(&self.slot) {
            *slot = Slot::Admitted(events);
        }
    }

    /// Stops one choice.
    pub(crate) fn cancel(&self, choice: usize) {
        if let Slot::Admitted(events) = &mut *lock(&self.slot) {
            events.cancel(choice);
        }
    }

    /// The next event with its choice, or the error once the time is up.
    pub(crate) fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<(usize, Stamped)>, Error>> {
        if let Slot::Admitted(events) = &mut *lock(&self.slot)
            && let Poll::Ready(received) = events.poll_recv(context)
        {
            return Poll::Ready(Ok(received.map(|(choice, event)| (choice, (event, events.sent_at())))));
        }
        self.poll_unpin(context).map(Err)
    }
}

fn lock(slot: &Mutex<Slot>) -> MutexGuard<'_, Slot> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Future for Deadline {
    type Output = Error;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Error> {
        self.task.poll_unpin(context).map(|ended| ended.unwrap_or_else(|_| Error::stopped()))
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        *lock(&self.slot) = Slot::Expired;
        self.task.abort();
    }
}
