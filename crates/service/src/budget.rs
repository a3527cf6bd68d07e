//! Bounds on what requests hold between them. A request that finds no room is told to try again.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Error;

/// An amount, below 4 GiB, that is lent in shares.
pub(crate) struct Budget {
    free: Arc<Semaphore>,
    /// What a request that finds too little left is told.
    refusal: &'static str,
}

/// Part of a [`Budget`], until it is dropped.
pub(crate) type Share = OwnedSemaphorePermit;

impl Budget {
    pub(crate) fn new(total: usize, refusal: &'static str) -> Self {
        Self { free: Arc::new(Semaphore::new(total.min(u32::MAX as usize))), refusal }
    }

    pub(crate) fn take(&self, amount: usize) -> Result<Share, Error> {
        let share =
            u32::try_from(amount).ok().and_then(|amount| Arc::clone(&self.free).try_acquire_many_owned(amount).ok());
        share.ok_or_else(|| Error::overloaded(self.refusal))
    }
}
