//! Blocking work, away from the threads that serve streams.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::Error;

/// Does a frontend's `work`: on another thread if it is `large`, since all streams share this one.
pub async fn offload_if<T: Send + 'static>(large: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    if !large {
        return work();
    }
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Bounds the threads, and so the memory, of one kind of work.
pub(crate) struct Pool(Arc<Semaphore>);

impl Pool {
    pub(crate) fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// Does `work` when its turn comes. Dropped before that, it does nothing.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let permit = Arc::clone(&self.0).acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|error| Error::internal(format!("preparing the request failed: {error}")))?
    }
}
