//! The decoder that every family is an arrangement of, written once for every backend.

#![forbid(unsafe_code)]

mod attention;
mod builder;
mod decoder;
mod delta;
mod feed_forward;
mod head;
mod layer;
mod rope;
pub mod vision;

use russet_checkpoint::{Checkpoint, Head};
use russet_kernels::{Backend, Batch};

use crate::decoder::Decoder;
use crate::head::MtpHead;

/// Why a model could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The weights are not those that the config describes.
    #[error(transparent)]
    Checkpoint(#[from] russet_checkpoint::Error),
    /// The backend could not take them.
    #[error(transparent)]
    Backend(#[from] russet_kernels::Error),
}

type Loaded<T> = Result<T, LoadError>;

/// A model whose weights are on a backend. It is only ever run on the backend that loaded it.
pub struct Model<B: Backend> {
    decoder: Decoder<B>,
    head: Option<MtpHead<B>>,
}

impl<B: Backend> Model<B> {
    /// Loads the decoder of `checkpoint`, which is not needed afterwards. Any MTP head is left out.
    pub fn load(checkpoint: &Checkpoint, backend: &mut B) -> Result<Self, LoadError> {
        Ok(Self { decoder: Decoder::load(checkpoint, backend)?, head: None })
    }

    /// Loads the decoder of `checkpoint`, and `head` to draft for it.
    pub fn load_with_head(checkpoint: &Checkpoint, head: &Head, backend: &mut B) -> Result<Self, LoadError> {
        head.check_fits(checkpoint.config())?;
        let decoder = Decoder::load(checkpoint, backend)?;
        Ok(Self { decoder, head: Some(MtpHead::load(checkpoint.config(), head, backend)?) })
    }

    /// Whether the model can run tentative batches.
    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// Submits one step, whose result [`Backend::collect`] gives. A tentative step runs only the head, and gives its
    /// logits for the token after each span's.
    pub fn submit(&self, backend: &mut B, batch: &Batch<'_>) -> russet_kernels::Result<B::Pending> {
        if batch.tentative && self.head.is_none() {
            return Err(russet_kernels::Error("a tentative step needs an MTP head".to_owned()));
        }
        let (step, has_outputs) = (backend.begin(batch)?, batch.outputs() > 0);
        let outputs = match &self.head {
            None => self.decoder.output_rows(backend, &step, has_outputs)?,
            Some(head) => {
                let embedded = self.decoder.embed(backend, &step)?;
                let hidden = if batch.tentative {
                    head.draft(backend, &step, &embedded)?
                } else {
                    let hidden = self.decoder.all_rows(backend, &step)?;
                    head.follow(backend, &step, &embedded, &hidden)?;
                    hidden
                };
                has_outputs.then(|| backend.output_rows(&step, hidden)).transpose()?
            }
        };
        let logits = outputs.map(|hidden| self.decoder.logits(backend, &hidden)).transpose()?;
        backend.submit(step, logits)
    }
}
