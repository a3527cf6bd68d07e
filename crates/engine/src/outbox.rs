//! Events on their way to readers, and how far behind each reader is.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use russet_sampling::{Alternatives, TokenLogprobs};
use russet_scheduler::SequenceId;
use tokio::sync::mpsc::UnboundedSender;

use crate::Event;

/// A reader is behind from when more than this is unread, until half of it is.
const MOST_UNREAD_BYTES: usize = 1 << 20;

/// An event for the request with `index` in its submission.
#[derive(Debug)]
pub(crate) struct Letter {
    pub(crate) index: usize,
    pub(crate) event: Event,
    pub(crate) sent_at: Instant,
}

/// The engine's end of a submission.
pub(crate) struct Mailbox {
    pub(crate) sender: UnboundedSender<Letter>,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) ids: Range<SequenceId>,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    unread_bytes: AtomicUsize,
    /// Only ever set before an event is sent, so a reader that takes every event is sure to see it.
    is_behind: AtomicBool,
}

impl Backlog {
    /// Counts `event` as read, and returns whether the reader was behind until now.
    pub(crate) fn catches_up_with(&self, event: &Event) -> bool {
        let bytes = bytes(event);
        self.unread_bytes.fetch_sub(bytes, SeqCst) - bytes <= MOST_UNREAD_BYTES / 2
            && self.is_behind.swap(false, SeqCst)
    }
}

/// Where one request's events go.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) index: usize,
}

/// Holds a step's events until the counters include them.
#[derive(Default)]
pub(crate) struct Outbox(Vec<(Address, Event)>);

impl Outbox {
    pub(crate) fn post(&mut self, address: &Address, event: Event) {
        self.0.push((address.clone(), event));
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The submissions that have events here, and whose readers are behind even without those. Each of those readers
    /// will send [`CaughtUp`](crate::handle::Command::CaughtUp) if it reads on.
    pub(crate) fn find_slow_readers(&self) -> Vec<Range<SequenceId>> {
        let mailboxes = self.0.iter().map(|(address, _)| &address.mailbox);
        let mut slow = Vec::new();
        for mailbox in mailboxes.filter(|mailbox| mailbox.backlog.unread_bytes.load(SeqCst) > MOST_UNREAD_BYTES) {
            mailbox.backlog.is_behind.store(true, SeqCst);
            if !slow.contains(&mailbox.ids) {
                slow.push(mailbox.ids.clone());
            }
        }
        slow
    }

    pub(crate) fn send(&mut self) {
        let sent_at = Instant::now();
        for (Address { mailbox, index }, event) in self.0.drain(..) {
            mailbox.backlog.unread_bytes.fetch_add(bytes(&event), SeqCst);
            // A reader that has gone has sent its cancellation.
            mailbox.sender.send(Letter { index, event, sent_at }).ok();
        }
    }
}

/// The memory that `event` takes while it is unread.
fn bytes(event: &Event) -> usize {
    let lists = |Alternatives { top, requested }: &Alternatives| size_of_val(&top[..]) + size_of_val(&requested[..]);
    let score = |score: &TokenLogprobs| size_of_val(score) + lists(&score.alternatives);
    let beyond = match event {
        Event::PromptLogprobs(scores) => scores.iter().map(score).sum(),
        Event::Token { logprobs: Some(logprobs), .. } => lists(&logprobs.alternatives),
        Event::NextLogprobs(alternatives) => lists(alternatives),
        _ => 0,
    };
    size_of::<Letter>() + beyond
}
