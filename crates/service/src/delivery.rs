//! What a request holds from its admission until its reply has been sent.

use std::sync::Arc;

use tokio::sync::watch;

use crate::budget::Share;

/// A reply that is still owed. While a clone lives, [`drained`](crate::Service::drained) waits, and a large reply keeps
/// its room in [`REPLY_VALUES`](crate::limits::REPLY_VALUES).
///
/// A [`Generation`](crate::Generation) has one. A server [takes](crate::RequestLog::take_delivery) another, and keeps it
/// until the last byte is written.
#[derive(Clone, Debug)]
pub struct Delivery {
    visit: watch::Receiver<()>,
    room: Option<Arc<Share>>,
}

impl Delivery {
    pub(crate) fn new(visit: watch::Receiver<()>, room: Share) -> Self {
        Self { visit, room: (room.charged() > 0).then(|| Arc::new(room)) }
    }

    /// Whether other requests may be refused for the room that it keeps.
    pub fn keeps_room(&self) -> bool {
        self.room.is_some()
    }

    /// One that only a drain waits for.
    #[must_use]
    pub fn without_room(&self) -> Self {
        Self { visit: self.visit.clone(), room: None }
    }
}
