//! Images on their way to the engine: fetched, inspected and placed, and only decoded once the request is valid.

mod fetch;
mod gallery;
mod source;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use russet_chat::ImageSource;
use russet_chat::image::{Header, ImageError, ImageProcessor};
use russet_checkpoint::{Image, Vision};
use russet_engine::{Engine, RequestImage};

use self::fetch::{Allowance, Fetcher};
pub(crate) use self::gallery::{Gallery, Inspected};
use crate::budget::Budget;
use crate::error::{at_most, require};
use crate::pool::Pool;
use crate::validate::Validated;
use crate::{Error, Field, limits};

/// How many images are decoded at once. The cores are the kernels' too, and a large image takes hundreds of megabytes.
const DECODING_THREADS: usize = 2;
/// How many images are downloaded at once, and how many of those for one request.
const FETCHING_THREADS: usize = 16;
const FETCHES_PER_REQUEST: usize = 4;

/// What a model that takes images needs for them.
pub(crate) struct Images {
    vision: Vision,
    processor: Arc<ImageProcessor>,
    fetcher: Arc<Fetcher>,
    fetching: Pool,
    decoding: Pool,
    /// [`limits::HELD_IMAGE_BYTES`].
    memory: Budget,
}

impl Images {
    pub(crate) fn new(vision: Vision, allowed_hosts: Vec<String>) -> Self {
        Self {
            processor: Arc::new(ImageProcessor::new(vision.clone())),
            vision,
            fetcher: Arc::new(Fetcher::new(allowed_hosts)),
            fetching: Pool::new(FETCHING_THREADS),
            decoding: Pool::new(DECODING_THREADS),
            memory: Budget::new(limits::HELD_IMAGE_BYTES, "too many images are waiting; try again shortly"),
        }
    }

    /// What stands for an image in a raw prompt.
    pub(crate) fn placeholder(&self) -> &'static str {
        self.processor.placeholder()
    }

    /// Downloads those of `sources` that are http(s) URLs, each once. If any is not allowed, none is requested.
    /// `hold` is told the size of each file.
    pub(crate) async fn fetch(
        &self,
        sources: Vec<ImageSource>,
        field: Field,
        mut hold: impl FnMut(usize) -> Result<(), Error>,
    ) -> Result<Gallery, Error> {
        let refusal = move |problem| Error::invalid(field, problem);
        let mut remote = HashMap::new();
        for source in sources {
            if let ImageSource::Url(url) = source
                && source::is_remote(&url)
            {
                at_most(field, url.len(), limits::URL_BYTES, "bytes in one http(s) URL")?;
                let uri = self.fetcher.permit(&url).map_err(refusal)?;
                remote.insert(url, uri);
            }
        }
        let allowance = Arc::new(Allowance { expiry: Instant::now() + limits::FETCH_TIME, fetched_bytes: 0.into() });
        let downloads = remote.into_iter().map(|(url, uri)| {
            let (fetcher, allowance) = (Arc::clone(&self.fetcher), Arc::clone(&allowance));
            self.fetching.run(move || Ok((url, fetcher.fetch(uri, &allowance).map_err(refusal)?)))
        });
        let mut downloads = stream::iter(downloads.collect::<Vec<_>>()).buffer_unordered(FETCHES_PER_REQUEST);
        let mut files = HashMap::new();
        while let Some((url, file)) = downloads.try_next().await? {
            hold(file.len())?;
            files.insert(url, ImageSource::File(file.into()));
        }
        Ok(Gallery::of(files))
    }

    /// An image that the engine has decoded only if it turns out to need the pixels.
    pub(crate) fn deferred(&self, image: &Arc<Inspected>) -> RequestImage {
        let (processor, file) = (Arc::clone(&self.processor), Arc::clone(image));
        let pixels = move || decode(&processor, &file).map_err(|error| format!("the request {error}"));
        RequestImage::deferred(image.digest, image.grid, pixels)
    }

    /// Decodes the images that are new to `engine`, so that a damaged one is refused before admission. The engine
    /// gives the request's share of the memory back when its last sequence ends.
    pub(crate) async fn decode(&self, request: &mut Validated, engine: &Engine) -> Result<(), Error> {
        let mut distinct: Vec<_> = request.images.iter().flatten().cloned().collect();
        let mut digests = HashSet::new();
        distinct.retain(|image| digests.insert(image.digest));
        let Some(field) = distinct.first().map(|image| image.field) else { return Ok(()) };
        let (seen, new): (Vec<_>, Vec<_>) = distinct.into_iter().partition(|image| engine.has_seen(&image.digest));
        let token_bytes = 3 * (self.vision.patch_size * self.vision.merge).pow(2);
        let files = seen.iter().map(|image| image.file.len());
        let bytes = files.chain(new.iter().map(|image| image.grid.tokens() * token_bytes)).sum::<usize>();
        require(bytes <= limits::HELD_IMAGE_BYTES, field, || {
            let (own, limit) = (bytes.div_ceil(1 << 20), limits::HELD_IMAGE_BYTES >> 20);
            format!(
                "holds images that take {own} MiB once decoded, and the limit is {limit}; send fewer or smaller ones"
            )
        })?;
        let share = Arc::new(self.memory.take(bytes)?);

        let decodings = new.into_iter().map(|image| {
            let processor = Arc::clone(&self.processor);
            self.decoding.run(move || {
                let pixels = decode(&processor, &image).map_err(|error| Error::invalid(image.field, error.to_string()));
                Ok((image.digest, RequestImage::decoded(pixels?)))
            })
        });
        let decodings: Vec<_> = decodings.collect();
        let decoded: HashMap<_, _> = stream::iter(decodings).buffered(DECODING_THREADS).try_collect().await?;
        for (sequence, images) in request.sequences.iter_mut().zip(std::mem::take(&mut request.images)) {
            for (slot, image) in sequence.images.iter_mut().zip(images) {
                *slot = decoded.get(&image.digest).unwrap_or(slot).clone().holding(Arc::clone(&share) as _);
            }
        }
        Ok(())
    }
}

fn header<'a>(processor: &ImageProcessor, file: &'a [u8], salt: Option<&str>) -> Result<Header<'a>, ImageError> {
    Ok(salt.into_iter().fold(processor.inspect(file)?, Header::salted))
}

fn decode(processor: &ImageProcessor, image: &Inspected) -> Result<Arc<Image>, ImageError> {
    processor.prepare(&header(processor, &image.file, image.salt.as_deref())?)
}
