//! Bounds on what requests hold between them. A request that finds no room is told to try again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Error;

/// An amount that is lent in shares. Clones lend from the same.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    left: Arc<AtomicUsize>,
    /// What each share holds outside the budget.
    allowance: usize,
    /// What a request that finds too little left is told.
    refusal: &'static str,
}

/// Part of a [`Budget`], until it is dropped.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub(crate) fn new(total: usize, refusal: &'static str) -> Self {
        Self { left: Arc::new(total.into()), allowance: 0, refusal }
    }

    /// Makes that much of each share free, so that large requests cannot crowd out the usual ones.
    pub(crate) fn with_allowance(self, allowance: usize) -> Self {
        Self { allowance, ..self }
    }

    pub(crate) fn empty_share(&self) -> Share {
        Share { budget: self.clone(), amount: 0 }
    }

    pub(crate) fn take(&self, amount: usize) -> Result<Share, Error> {
        let mut share = self.empty_share();
        share.grow(amount).map(|()| share)
    }
}

impl Share {
    pub(crate) fn grow(&mut self, amount: usize) -> Result<(), Error> {
        let Budget { left, allowance, refusal } = &self.budget;
        let more = (self.amount + amount).saturating_sub(*allowance) - self.charged();
        let taken = left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(more));
        taken.map_err(|_| Error::overloaded(refusal))?;
        self.amount += amount;
        Ok(())
    }

    /// What it takes from the budget.
    pub(crate) fn charged(&self) -> usize {
        self.amount.saturating_sub(self.budget.allowance)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.left.fetch_add(self.charged(), Ordering::Relaxed);
    }
}
