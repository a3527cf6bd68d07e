//! Images as requests carry them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use russet_checkpoint::{Grid, Image};

pub(super) type Decode = dyn Fn() -> Result<Arc<Image>, String> + Send + Sync;

/// One image of a prompt.
#[derive(Clone)]
pub struct RequestImage {
    pub(crate) digest: [u8; 32],
    pub(crate) grid: Grid,
    pub(super) pixels: Pixels,
    _held: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone)]
pub(super) enum Pixels {
    Decoded(Arc<Image>),
    Deferred(Arc<Decode>),
}

impl RequestImage {
    /// An image whose pixels are at hand.
    pub fn decoded(image: Arc<Image>) -> Self {
        Self { digest: image.digest, grid: image.grid, pixels: Pixels::Decoded(image), _held: None }
    }

    /// An image that may never need decoding, because the engine [has seen](crate::Engine::has_seen) it. If it does,
    /// `decode` runs on a thread of its own, and its error fails the request.
    pub fn deferred(
        digest: [u8; 32],
        grid: Grid,
        decode: impl Fn() -> Result<Arc<Image>, String> + Send + Sync + 'static,
    ) -> Self {
        Self { digest, grid, pixels: Pixels::Deferred(Arc::new(decode)), _held: None }
    }

    /// Keeps `guard`, such as a share of some memory, until the engine is done with the image's request.
    pub fn holding(self, guard: Arc<dyn Any + Send + Sync>) -> Self {
        Self { _held: Some(guard), ..self }
    }
}

impl fmt::Debug for RequestImage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RequestImage").field("grid", &self.grid).finish_non_exhaustive()
    }
}
