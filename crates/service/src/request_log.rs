//! One log line for each request.
//!
//! Besides the id and the route, a line holds only numbers and the server's own words. An error's message is left out,
//! since it may quote the request.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::Level;

use crate::{Delivery, Error, ErrorKind, Field, Usage, limits};

tokio::task_local! {
    static CURRENT: RequestLog;
}

/// The log line of one request, which is written when the last clone is dropped.
///
/// A server makes one as a request arrives and handles the request in its [`scope`](Self::scope), so that those which
/// never reach the [`Service`](crate::Service) have a line too. A call outside any scope is logged at the debug level.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    id: String,
    route: Option<String>,
    arrived: Instant,
    /// Whether it is of no interest unless access is denied or it fails.
    is_routine: bool,
    status: Option<u16>,
    is_complete: bool,
    error: Option<(ErrorKind, Option<Field>)>,
    /// Present if the request was admitted.
    work: Option<Work>,
    /// Likewise, until the server takes it.
    delivery: Option<Delivery>,
}

/// What the engine did for a request.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) choices: usize,
    pub(crate) usage: Usage,
    /// From admission until a choice first ran.
    pub(crate) queue_time: Option<Duration>,
    /// From arrival to the first token of any choice.
    pub(crate) first_token_time: Option<Duration>,
}

impl RequestLog {
    /// Starts the clock of a request to `route`. Without an `id` from the client, it gets a random one.
    pub fn new(route: &str, id: Option<&str>) -> Self {
        let log = Self::open(Some(bounded(route)), false);
        log.rename(id);
        log
    }

    fn open(route: Option<String>, is_routine: bool) -> Self {
        let (id, arrived) = (format!("{:032x}", fastrand::u128(..)), Instant::now());
        let (status, is_complete, error, work, delivery) = Default::default();
        Self(Arc::new(Mutex::new(Line { id, route, arrived, is_routine, status, is_complete, error, work, delivery })))
    }

    /// The one in whose scope this runs, or else a new one.
    pub(crate) fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| Self::open(None, true))
    }

    /// Runs `handler`, whose calls to the service fill in this line.
    pub async fn scope<T>(&self, handler: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), handler).await
    }

    /// The id, which a request's body may have changed since it arrived.
    pub fn id(&self) -> String {
        self.line().id.clone()
    }

    /// Marks a health check or the like, which is logged at the debug level unless access is denied or it fails.
    pub fn mark_routine(&self) {
        self.line().is_routine = true;
    }

    /// Notes the status of the reply, in HTTP's numbers.
    pub fn set_status(&self, status: u16) {
        self.line().status = Some(status);
    }

    /// What the request holds until its reply has been sent, if the service has taken it on.
    pub fn take_delivery(&self) -> Option<Delivery> {
        self.line().delivery.take()
    }

    pub(crate) fn set_delivery(&self, delivery: Delivery) {
        self.line().delivery = Some(delivery);
    }

    pub(crate) fn rename(&self, id: Option<&str>) {
        if let Some(id) = id.filter(|id| !id.is_empty()) {
            self.line().id = bounded(id);
        }
    }

    pub(crate) fn arrived(&self) -> Instant {
        self.line().arrived
    }

    pub(crate) fn set_work(&self, work: Work, is_complete: bool) {
        let mut line = self.line();
        (line.work, line.is_complete) = (Some(work), is_complete);
    }

    pub(crate) fn set_error(&self, error: &Error) {
        self.line().error = Some((error.kind(), error.field()));
    }

    /// Notes how a call has ended. Any generation that it started has the last word.
    pub(crate) fn conclude<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect(|_| self.line().is_complete = true).inspect_err(|error| self.set_error(error))
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The start of a client's text, with nothing that could end a line or steer a terminal.
fn bounded(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(limits::ID_BYTES)];
    start.replace(|character: char| character.is_control() || matches!(character, '\u{2028}' | '\u{2029}'), "?")
}

impl Line {
    fn outcome(&self) -> &'static str {
        match (self.error, self.work, self.status) {
            (Some((ErrorKind::Internal | ErrorKind::Timeout, _)), ..) | (Some(_), Some(_), _) => "failed",
            (Some(_), None, _) => "refused",
            _ if self.is_complete => "finished",
            (None, Some(_), _) | (None, None, None) => "cancelled",
            (None, None, Some(..400)) => "finished",
            (None, None, Some(400..500 | 503)) => "refused",
            (None, None, Some(_)) => "failed",
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let (outcome, work) = (self.outcome(), self.work);
        let count = |pick: fn(Usage) -> usize| work.map(|work| pick(work.usage));
        let drafts = work.map(|work| work.usage).filter(|usage| usage.drafted_tokens > 0);
        let milliseconds = |time: Duration| time.as_millis() as u64;
        macro_rules! write_at {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    id = self.id,
                    route = self.route,
                    status = self.status,
                    outcome,
                    error = self.error.map(|(kind, _)| kind.name()),
                    field = self.error.and_then(|(_, field)| field).map(Field::name),
                    choices = work.map(|work| work.choices).filter(|&choices| choices > 1),
                    prompt_tokens = count(|usage| usage.prompt_tokens),
                    cached_tokens = count(|usage| usage.cached_tokens),
                    completion_tokens = count(|usage| usage.completion_tokens),
                    drafted_tokens = drafts.map(|usage| usage.drafted_tokens),
                    accepted_tokens = drafts.map(|usage| usage.accepted_tokens),
                    queue_ms = work.and_then(|work| work.queue_time).map(milliseconds),
                    first_token_ms = work.and_then(|work| work.first_token_time).map(milliseconds),
                    total_ms = milliseconds(self.arrived.elapsed()),
                    "request"
                )
            };
        }
        match outcome {
            "failed" => write_at!(Level::WARN),
            _ if self.is_routine && !matches!(self.status, Some(401 | 403)) => write_at!(Level::DEBUG),
            _ => write_at!(Level::INFO),
        }
    }
}
