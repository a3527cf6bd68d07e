//! The reader's end of a submission.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use russet_scheduler::SequenceId;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::Event;
use crate::handle::Command;
use crate::outbox::{Backlog, Letter, Mailbox};

/// The events of the requests that were submitted together, each with its request's index. Dropping it cancels them.
///
/// The engine never waits for a reader. Once 1 MiB of events is unread, their requests are
/// [paused](crate::Counters::paused) until half of it has been read. They fail if that takes ten minutes, or if newer
/// paused requests exceed [`max_requests`](crate::Capabilities::max_requests).
#[derive(Debug)]
pub struct Events {
    receiver: UnboundedReceiver<Letter>,
    backlog: Arc<Backlog>,
    commands: mpsc::Sender<Command>,
    ids: Range<SequenceId>,
    /// For each request, whether more events are to be delivered.
    open: Vec<bool>,
    open_count: usize,
    sent_at: Instant,
}

impl Events {
    /// Both ends, for the requests with `ids`.
    pub(crate) fn channel(ids: Range<SequenceId>, commands: mpsc::Sender<Command>) -> (Mailbox, Self) {
        let ((sender, receiver), backlog) = (unbounded_channel(), Arc::<Backlog>::default());
        let mailbox = Mailbox { sender, backlog: Arc::clone(&backlog), ids: ids.clone() };
        let open = vec![true; ids.clone().count()];
        (mailbox, Self { receiver, backlog, commands, ids, open_count: open.len(), open, sent_at: Instant::now() })
    }

    /// When the engine sent the event that was received last, however long it then lay unread.
    pub fn sent_at(&self) -> Instant {
        self.sent_at
    }

    /// The next event, or `None` once every request has finished, failed or been cancelled. Cancel-safe.
    pub async fn recv(&mut self) -> Option<(usize, Event)> {
        std::future::poll_fn(|context| self.poll_recv(context)).await
    }

    /// [`recv`](Self::recv) for a `Stream` implementation.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Event)>> {
        while self.open_count > 0 {
            let received = ready!(self.receiver.poll_recv(context));
            if let Some(event) = self.deliver(received) {
                return Poll::Ready(Some(event));
            }
        }
        Poll::Ready(None)
    }

    /// [`recv`](Self::recv) for a thread outside any async runtime.
    pub fn blocking_recv(&mut self) -> Option<(usize, Event)> {
        while self.open_count > 0 {
            let received = self.receiver.blocking_recv();
            if let Some(event) = self.deliver(received) {
                return Some(event);
            }
        }
        None
    }

    /// Stops one request within a step. None of its events is delivered after this, not even `Finished`.
    pub fn cancel(&mut self, index: usize) {
        if self.close(index) {
            // An engine that has stopped has nothing to cancel.
            self.commands.send(Command::Cancel(self.ids.start + index as u64)).ok();
        }
    }

    /// Filters out the events of closed requests. A channel that ends early fails the open ones.
    fn deliver(&mut self, received: Option<Letter>) -> Option<(usize, Event)> {
        let (index, event) = match received {
            Some(Letter { index, event, sent_at }) => {
                if self.backlog.catches_up_with(&event) {
                    self.commands.send(Command::CaughtUp(self.ids.clone())).ok();
                }
                self.sent_at = sent_at;
                (index, event)
            }
            None => (self.open.iter().position(|&open| open)?, Event::Failed("the engine has stopped".into())),
        };
        let wanted = match event {
            Event::Finished { .. } | Event::Failed(_) => self.close(index),
            _ => self.open[index],
        };
        wanted.then_some((index, event))
    }

    /// Returns whether the request was open.
    fn close(&mut self, index: usize) -> bool {
        let was_open = std::mem::take(&mut self.open[index]);
        self.open_count -= usize::from(was_open);
        was_open
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        (0..self.open.len()).for_each(|index| self.cancel(index));
    }
}
