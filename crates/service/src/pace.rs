//! How soon a full queue is likely to have room.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::limits;

/// The weight of all earlier choices beside the latest.
const MEMORY: u64 = 7;
const LONGEST_HINT_SECONDS: u64 = 60;

/// A moving average of how long choices run, in microseconds. Of two updates at once, one may be lost.
#[derive(Default)]
pub(crate) struct Pace(AtomicU64);

impl Pace {
    pub(crate) fn record(&self, run_time: Duration) {
        let (earlier, own) = (self.0.load(Relaxed), run_time.as_micros() as u64);
        self.0.store(if earlier == 0 { own } else { (earlier * MEMORY + own) / (MEMORY + 1) }, Relaxed);
    }

    /// The time until one of `running` choices ends, in whole seconds.
    pub(crate) fn retry_hint(&self, running: usize) -> Duration {
        let seconds = self.0.load(Relaxed).div_ceil(1_000_000 * running.max(1) as u64);
        Duration::from_secs(seconds.min(LONGEST_HINT_SECONDS)).max(limits::RETRY_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hint_follows_recent_choices_within_its_bounds() {
        let pace = Pace::default();
        let hints = || [0, 1, 8, 1000].map(|running| pace.retry_hint(running).as_secs());
        assert_eq!(hints(), [1; 4]);
        pace.record(Duration::from_secs(100));
        assert_eq!(hints(), [60, 60, 13, 1]);
        (0..100).for_each(|_| pace.record(Duration::from_millis(2500)));
        assert_eq!(hints(), [3, 3, 1, 1]);
    }
}
