//! What other threads ask of the engine.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use russet_kernels::Encoder;

use super::Worker;
use crate::Request;
use crate::device::Device;
use crate::guide::Guide;
use crate::handle::Command;
use crate::job::{Job, Outcome};
use crate::outbox::{Address, Mailbox};

/// A shorter gap between requests is part of one burst, which will need its memory again.
const LULL: Duration = Duration::from_secs(2);

impl<B: Encoder> Worker<B> {
    /// Handles every command that has arrived, sleeping until the first if `idle`. Returns false to stop.
    pub(super) fn receive(&mut self, inbox: &Receiver<Command>, idle: bool) -> bool {
        let first = if idle { self.rest(inbox) } else { None };
        for command in first.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Submit(requests, mailbox) => self.add(requests, Arc::new(mailbox)),
                Command::Cancel(id) => {
                    self.scheduler.finish(id);
                    self.close(id);
                }
                Command::CaughtUp(ids) => self.resume(ids),
                Command::Decoded(key, decoded) => {
                    if let Some(images) = &mut self.images {
                        images.receive(key, decoded);
                    }
                }
                Command::Followed(id, follower, found) => {
                    match self.jobs.get_mut(&id).map(|job| job.guide.receive(follower, found).map(|()| job.finish())) {
                        Some(Ok(finish)) => self.advance(id, Outcome { finish, ..Outcome::default() }, false),
                        Some(Err(cause)) => self.abort(id, cause.into()),
                        None => {}
                    }
                }
                Command::Stop => return false,
            }
        }
        true
    }

    /// Waits until a command arrives or a pause runs out. Meanwhile the backend prepares for later steps, and if none
    /// comes soon, gives memory back.
    fn rest(&mut self, inbox: &Receiver<Command>) -> Option<Command> {
        self.speculator.interrupt();
        self.rest_after(Device::prepare_while_idle, inbox, LULL)
            .or_else(|| self.rest_after(Device::shrink_while_idle, inbox, Duration::MAX))
    }

    /// Repeats `chore` until it is done, and then sleeps for at most `limit`. A command ends either.
    fn rest_after(
        &mut self,
        chore: fn(&mut Device<B>) -> bool,
        inbox: &Receiver<Command>,
        limit: Duration,
    ) -> Option<Command> {
        loop {
            if let Ok(command) = inbox.try_recv() {
                return Some(command);
            }
            if !chore(self.scheduler.store()) {
                let time_left = self.pauses.expiry().map_or(limit, |expiry| limit.min(expiry - Instant::now()));
                return inbox.recv_timeout(time_left).ok();
            }
        }
    }

    fn add(&mut self, requests: Vec<Request>, mailbox: Arc<Mailbox>) {
        let keys = &mut self.shared.image_keys.lock().unwrap_or_else(PoisonError::into_inner);
        for (index, (id, request)) in mailbox.ids.clone().zip(requests).enumerate() {
            let address = Address { mailbox: Arc::clone(&mailbox), index };
            let guide = Guide::new(&request, id, self.capabilities.vocab_size, &self.commands, &self.watchdog);
            let (job, sequence) = Job::new(request, address, guide, &self.capabilities, keys);
            self.jobs.insert(id, job);
            self.scheduler.add(id, sequence);
        }
    }
}
