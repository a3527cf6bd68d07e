//! The images of one request, from their sources to their places in its prompts. Nothing here decodes one.

use std::collections::HashMap;
use std::sync::Arc;

use russet_chat::{ImageSource, Tokenizer};
use russet_checkpoint::Grid;

use super::{Images, header, source};
use crate::error::at_most;
use crate::{Error, Field, limits};

/// An image file whose header is within the limits.
pub(crate) struct Inspected {
    pub(super) file: Arc<[u8]>,
    /// Of the file and the salt. Every cache of images goes by it.
    pub(super) digest: [u8; 32],
    pub(super) salt: Option<Arc<str>>,
    pub(super) grid: Grid,
    /// The field that it came in.
    pub(super) field: Field,
    /// What takes the place of its placeholder.
    ids: Vec<u32>,
}

/// A request's images.
#[derive(Default)]
pub(crate) struct Gallery {
    /// The files behind its http(s) URLs.
    fetched: HashMap<Arc<str>, ImageSource>,
    /// Prompts of a batch can share one.
    inspected: HashMap<Key, (ImageSource, Arc<Inspected>)>,
}

/// The address of a source's bytes, which keeping the source keeps unique, and the salt.
type Key = (usize, Option<Arc<str>>);

impl Gallery {
    pub(super) fn of(fetched: HashMap<Arc<str>, ImageSource>) -> Self {
        Self { fetched, ..Self::default() }
    }

    pub(crate) fn inspect(
        &mut self,
        source: &ImageSource,
        salt: &Option<Arc<str>>,
        field: Field,
        images: &Images,
        tokenizer: &Tokenizer,
    ) -> Result<Arc<Inspected>, Error> {
        let source = match source {
            ImageSource::Url(url) if source::is_remote(url) => self.fetched.get(url).unwrap_or(source),
            _ => source,
        };
        let address = match source {
            ImageSource::File(file) => file.as_ptr().addr(),
            ImageSource::Url(url) => url.as_ptr().addr(),
        };
        let key = (address, salt.clone());
        if let Some((_, inspected)) = self.inspected.get(&key) {
            return Ok(Arc::clone(inspected));
        }
        let file = match source {
            ImageSource::File(file) => Ok(Arc::clone(file)),
            ImageSource::Url(url) => source::embedded_file(url),
        };
        let file = file.map_err(|problem| Error::invalid(field, problem))?;
        let header = header(&images.processor, &file, salt.as_deref());
        let header = header.map_err(|error| Error::invalid(field, error.to_string()))?;
        let (digest, grid) = (header.digest(), header.grid());
        // An expansion starts and ends with special tokens, so it has the same ids by itself as in a prompt.
        let ids = tokenizer.encode(&images.processor.expansion(grid), false);
        let ids = ids.map_err(|error| Error::invalid(field, error.to_string()))?;
        let inspected = Arc::new(Inspected { file, digest, salt: salt.clone(), grid, field, ids });
        self.inspected.insert(key, (source.clone(), Arc::clone(&inspected)));
        Ok(inspected)
    }
}

impl Images {
    /// The prompt `ids`, of the field `field`, with each placeholder replaced by the tokens of the next image.
    pub(crate) fn place(&self, ids: Vec<u32>, images: &[Arc<Inspected>], field: Field) -> Result<Vec<u32>, Error> {
        let (token, placeholder, count) = (self.vision.image_token, self.processor.placeholder(), images.len());
        let slots = ids.iter().filter(|&&id| id == token).count();
        if slots == count {
            let length = ids.len() - slots + images.iter().map(|image| image.ids.len()).sum::<usize>();
            at_most(field, length, limits::TOKENS, "tokens in all")?;
            let mut tokens = images.iter().map(|image| &image.ids[..]);
            let pieces = ids.chunks(1).map(|id| if id == [token] { tokens.next().unwrap_or(id) } else { id });
            return Ok(pieces.flatten().copied().collect());
        }
        let problem = match field {
            Field::Messages => format!("holds {count} images, but the model's chat template shows {slots} of them"),
            // The ids of a prompt that was tokenized with its images.
            _ if slots == images.iter().map(|image| image.grid.tokens()).sum::<usize>() => return Ok(ids),
            _ => format!("has the placeholder {placeholder} {slots} times for {count} images; write it once for each"),
        };
        Err(Error::invalid(field, problem))
    }
}
