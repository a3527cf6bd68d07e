//! Bounds on a request while a frontend reads and parses it, before there is anything to validate.

mod json;

use std::fmt::Display;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use prometheus_client::metrics::counter::Counter;
use tokio::time::{Instant, timeout_at};

use crate::budget::{Budget, Share};
use crate::{Service, limits, offload_if};

/// About what one parsed value takes, in an object of its own.
const VALUE_BYTES: usize = 256;
/// What a request holds outside the budget, so that large ones cannot crowd out the usual ones.
const FREE_BYTES: usize = 256 << 10;
/// Parsing more than this takes long enough to be felt in other streams.
const LARGE_BYTES: usize = 64 << 10;
const BUSY: &str = "the server is reading too many large requests; try again";

/// Why a request was not read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It has more than this many bytes.
    #[error("the request is larger than {} MiB; split it", .0 >> 20)]
    TooLarge(usize),
    /// It stalled, or trickled.
    #[error(
        "the request fell {} seconds behind a rate of {} KiB a second; send it again",
        limits::UPLOAD_DELAY.as_secs(),
        limits::UPLOAD_RATE >> 10
    )]
    TooSlow,
    /// Its connection failed.
    #[error("the request could not be read: {0}")]
    Unreadable(String),
    /// Other requests hold the budget; the same one may work after [`limits::RETRY_AFTER`].
    #[error("{BUSY}")]
    Busy,
    /// A field holds too much.
    #[error("`{field}` {problem}")]
    Excess {
        /// The field in which the limit was passed, as the client spelled it.
        field: String,
        /// The rest of a sentence that starts with its name.
        problem: String,
    },
}

/// What claims are made on.
pub(crate) struct Intake {
    /// [`limits::INTAKE_BYTES`].
    pub(crate) budget: Budget,
    refusals: Counter,
}

/// One request's share of the memory for reading and parsing. Keep it until the request is admitted or refused.
#[derive(Debug)]
pub struct Claim {
    share: Share,
    refusals: Counter,
    max_bytes: usize,
    values: usize,
}

impl Service {
    /// A claim that holds nothing yet.
    pub fn claim(&self) -> Claim {
        self.0.intake.claim(limits::request_bytes(self.info().takes_images()))
    }
}

impl Intake {
    pub(crate) fn new(refusals: Counter) -> Self {
        Self { budget: Budget::new(limits::INTAKE_BYTES, BUSY).with_allowance(FREE_BYTES), refusals }
    }

    fn claim(&self, max_bytes: usize) -> Claim {
        Claim { share: self.budget.empty_share(), refusals: self.refusals.clone(), max_bytes, values: 0 }
    }
}

impl Claim {
    /// Joins the `chunks` of a request whose headers `declared` its length. Only what has arrived is held.
    pub async fn receive(
        &mut self,
        declared: Option<usize>,
        mut chunks: impl Stream<Item = Result<impl AsRef<[u8]>, impl Display>> + Unpin,
    ) -> Result<Vec<u8>, Refusal> {
        let too_large = Refusal::TooLarge(self.max_bytes);
        if declared > Some(self.max_bytes) {
            return Err(too_large);
        }
        let (mut bytes, mut deadline) = (Vec::new(), Instant::now() + limits::UPLOAD_DELAY);
        while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(|_| Refusal::TooSlow)? {
            let chunk = chunk.map_err(|error| Refusal::Unreadable(error.to_string()))?;
            let chunk = chunk.as_ref();
            let length = bytes.len() + chunk.len();
            if length > self.max_bytes {
                return Err(too_large);
            }
            self.hold(chunk.len())?;
            if length > bytes.capacity() {
                // Doubling, but not past the end.
                bytes.reserve_exact((2 * length).min(declared.unwrap_or(self.max_bytes)).max(length) - bytes.len());
            }
            bytes.extend_from_slice(chunk);
            // A fast start saves no time for later.
            let earned = Duration::from_secs_f64(chunk.len() as f64 / limits::UPLOAD_RATE as f64);
            deadline = (deadline + earned).min(Instant::now() + limits::UPLOAD_DELAY);
        }
        Ok(bytes)
    }

    /// Hands itself and the received `bytes` to `parse`: on another thread if they are many.
    pub async fn parse<T: Send + 'static>(
        self,
        bytes: Vec<u8>,
        parse: impl FnOnce(Self, Vec<u8>) -> T + Send + 'static,
    ) -> T {
        offload_if(bytes.len() > LARGE_BYTES, move || parse(self, bytes)).await
    }

    /// Counts values of `field` that are about to be parsed.
    pub fn count_values(&mut self, field: &str, values: usize) -> Result<(), Refusal> {
        self.values += values;
        if self.values > limits::VALUES {
            return Err(json::Excess::Values.in_field(field));
        }
        self.hold(values * VALUE_BYTES)
    }

    /// Counts the JSON `text` of `field` before it is parsed. It need not be valid.
    pub fn count_json(&mut self, field: &str, text: &str) -> Result<(), Refusal> {
        let size = json::measure(text, &[], limits::VALUES.saturating_sub(self.values));
        self.count_values(field, size.map_err(|(_, excess)| excess.in_field(field))?.values)
    }

    /// The same for a whole request. The numbers in the fields `id_fields` will be parsed as token ids, which are small.
    pub fn count_object(&mut self, text: &str, id_fields: &[&str]) -> Result<(), Refusal> {
        let size = json::measure(text, id_fields, limits::VALUES.saturating_sub(self.values));
        let size = size.map_err(|(field, excess)| excess.in_field(field))?;
        self.values += size.values;
        self.hold(size.values * VALUE_BYTES + size.ids * size_of::<u32>())
    }

    fn hold(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.share.grow(bytes).map_err(|_| {
            self.refusals.inc();
            Refusal::Busy
        })
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;

    use super::*;

    /// Receives chunks of these sizes, each after a pause of `seconds`. Returns the length, and the seconds it took.
    async fn upload(sizes: impl IntoIterator<Item = usize>, seconds: u64) -> (Result<usize, Refusal>, u64) {
        let chunks = stream::iter(sizes).then(async |size| {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            Ok::<_, Infallible>(vec![0; size])
        });
        let start = Instant::now();
        let received = Intake::new(Counter::default()).claim(32 << 20).receive(None, std::pin::pin!(chunks)).await;
        (received.map(|bytes| bytes.len()), start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_steady_upload_may_take_long_but_a_trickle_may_not() {
        assert_eq!(upload([limits::UPLOAD_RATE; 200], 1).await, (Ok(200 * limits::UPLOAD_RATE), 200));
        let delay = limits::UPLOAD_DELAY.as_secs();
        assert_eq!(upload(std::iter::repeat(1), 1).await, (Err(Refusal::TooSlow), delay));
        let after_a_burst = std::iter::once(16 << 20).chain(std::iter::repeat(1));
        assert_eq!(upload(after_a_burst, 1).await, (Err(Refusal::TooSlow), 1 + delay));
    }

    #[test]
    fn a_spent_budget_turns_away_only_large_requests_until_it_is_given_back() {
        let intake = Intake::new(Counter::default());
        let mut hog = intake.claim(0);
        hog.hold(FREE_BYTES + limits::INTAKE_BYTES).unwrap();
        assert_eq!(intake.claim(0).hold(FREE_BYTES), Ok(()));
        assert_eq!(intake.claim(0).count_values("tools", limits::VALUES), Err(Refusal::Busy));
        drop(hog);
        assert_eq!(intake.claim(0).count_values("tools", limits::VALUES), Ok(()));
        assert_eq!(intake.claim(0).hold(FREE_BYTES + limits::INTAKE_BYTES), Ok(()));
        assert_eq!(intake.refusals.get(), 1);
    }
}
