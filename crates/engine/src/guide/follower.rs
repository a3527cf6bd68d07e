//! A matcher that runs between two steps only while it is quick.
//!
//! A usual mask takes less time than handing it to another thread would, with every core busy in kernels. So each
//! sequence earns some of the engine's time with each token, and finds its masks elsewhere once it has spent more.

use std::sync::Arc;
use std::time::Instant;

use russet_sampling::{Grammar, Matcher, Next};

use super::Watchdog;

/// The seconds that a token earns.
const ALLOWANCE: f64 = 0.000_5;
/// The most that can be saved or owed. A grammar's first masks are its slowest.
const SAVINGS: f64 = 0.04;
/// Making a matcher cannot be interrupted. If it takes longer than this, it is done elsewhere.
const LONGEST_SETUP: f64 = 0.002;

pub(crate) struct Follower {
    grammar: Arc<dyn Grammar>,
    /// With the number of `tokens` that it has taken. One that was interrupted is dropped.
    matcher: Option<(Box<dyn Matcher>, usize)>,
    tokens: Vec<u32>,
    credit: f64,
    /// Masks are made elsewhere until there are this many tokens. It doubles at each interruption, since each one
    /// means replaying them all.
    away_until: usize,
}

impl Follower {
    pub(super) fn new(grammar: Arc<dyn Grammar>) -> Self {
        let credit = if grammar.setup_time().as_secs_f64() > LONGEST_SETUP { 0.0 } else { SAVINGS };
        Self { grammar, matcher: None, tokens: Vec::new(), credit, away_until: 0 }
    }

    /// What may follow `token`, or `None` if another thread is to [`catch_up`](Self::catch_up).
    pub(super) fn push(&mut self, token: u32, watchdog: &Watchdog) -> Option<Result<Next, String>> {
        self.tokens.push(token);
        if self.credit <= 0.0 || self.tokens.len() < self.away_until {
            return None;
        }
        let found = watchdog.guard(self.matcher().0.interrupter(), || self.catch_up());
        if found.is_none() {
            (self.matcher, self.away_until) = (None, 2 * self.tokens.len());
        }
        found
    }

    /// Gives the matcher the tokens that it lacks, which are at least one.
    pub(super) fn catch_up(&mut self) -> Result<Next, String> {
        let (started, count) = (Instant::now(), self.tokens.len());
        let taken = std::mem::replace(&mut self.matcher().1, count);
        let found = (taken..count).try_fold(Next::default(), |_, index| {
            let token = self.tokens[index];
            self.matcher().0.advance(token)
        });
        self.credit = (self.credit + ALLOWANCE - started.elapsed().as_secs_f64()).clamp(-SAVINGS, SAVINGS);
        found
    }

    fn matcher(&mut self) -> &mut (Box<dyn Matcher>, usize) {
        self.matcher.get_or_insert_with(|| (self.grammar.matcher(), 0))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
    use std::time::Duration;

    use super::*;

    const SLOW: u32 = 1;

    /// On the engine's thread, the mask after [`SLOW`] lasts until it is interrupted.
    #[derive(Clone, Debug, Default)]
    struct Sluggish {
        first: Next,
        masks: Arc<AtomicUsize>,
        is_elsewhere: Arc<AtomicBool>,
        interrupted: Arc<AtomicBool>,
    }

    impl Grammar for Sluggish {
        fn first(&self) -> &Next {
            &self.first
        }

        fn matcher(&self) -> Box<dyn Matcher> {
            Box::new(Self { interrupted: Arc::default(), ..self.clone() })
        }

        fn setup_time(&self) -> Duration {
            Duration::ZERO
        }
    }

    impl Matcher for Sluggish {
        fn advance(&mut self, token: u32) -> Result<Next, String> {
            self.masks.fetch_add(1, SeqCst);
            while token == SLOW && !self.is_elsewhere.load(SeqCst) && !self.interrupted.load(SeqCst) {
                std::thread::yield_now();
            }
            Ok(Next::default())
        }

        fn interrupter(&self) -> Box<dyn Fn() + Send> {
            let interrupted = Arc::clone(&self.interrupted);
            Box::new(move || interrupted.store(true, SeqCst))
        }
    }

    #[test]
    fn replays_after_interruptions_stay_linear() {
        const TOKENS: usize = 4000;
        let (grammar, watchdog) = (Sluggish::default(), Watchdog::default());
        let mut follower = Follower::new(Arc::new(grammar.clone()));
        for position in 1..=TOKENS {
            grammar.is_elsewhere.store(false, SeqCst);
            let found = follower.push(if position % 100 == 0 { SLOW } else { 0 }, &watchdog);
            grammar.is_elsewhere.store(true, SeqCst);
            assert!(found.unwrap_or_else(|| follower.catch_up()).is_ok());
        }
        let masks = grammar.masks.load(SeqCst);
        assert!(masks > TOKENS && masks < 4 * TOKENS, "{masks}");
    }
}
