//! Getting running sequences the rows of their images.
//!
//! One image is encoded at a time, for the oldest sequence that lacks one, in pieces between steps. Rows that requests
//! hold never block that for good: a sequence gets its images in order, so it can always compute past those it has.
//! While none is lacking, the memory for that is lent to the sequences.

mod cache;
mod keys;
mod prompt;
mod request;

use std::sync::{Arc, mpsc};

use russet_checkpoint::Image;
use russet_kernels::{Encoder, Error, Result};
use russet_model::vision::{Encoding, Tower};
use russet_scheduler::SequenceId;

use self::cache::RowCache;
pub(crate) use self::keys::{Key, Keys, is_image};
use self::prompt::Slot;
pub(crate) use self::prompt::{PromptImages, layout};
use self::request::Pixels;
pub use self::request::RequestImage;
use crate::device::Scheduler;
use crate::handle::Command;
use crate::job::Jobs;
use crate::outbox::Outbox;
use crate::runner::contain;
use crate::{Counters, ImageProgress};

/// Encoding takes half of each step's budget, so that other prompts advance too.
pub(crate) fn piece_tokens(image_step_tokens: usize) -> usize {
    image_step_tokens.div_ceil(2)
}

/// The pixels of an image, or why there are none.
pub(crate) type Decoded = std::result::Result<Arc<Image>, String>;

enum Stage<B: Encoder> {
    /// On another thread.
    Decoding,
    /// Waiting for memory, if there are pixels.
    Decoded(Decoded),
    Encoding(Box<Encoding<B>>),
}

/// The requests that wanted an image, and why they cannot have it.
pub(crate) struct Failure(pub(crate) Vec<SequenceId>, pub(crate) Error);

pub(crate) struct Images<B: Encoder> {
    tower: Tower<B>,
    piece_tokens: usize,
    /// For the cache and the encoder's work together.
    budget: usize,
    /// Whether rows are kept for later requests.
    reuse: bool,
    cache: RowCache,
    work: Option<(Key, Stage<B>)>,
}

impl<B: Encoder> Images<B> {
    pub(crate) fn new(tower: Tower<B>, piece_tokens: usize, budget: usize, reuse: bool) -> Self {
        Self { tower, piece_tokens, budget, reuse, cache: RowCache::default(), work: None }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        let working =
            if let Some((_, Stage::Encoding(encoding))) = &self.work { encoding.plan().peak_bytes } else { 0 };
        self.cache.bytes() + working
    }

    /// Whether nothing can be done here until a [`Command::Decoded`] arrives.
    pub(crate) fn is_decoding(&self) -> bool {
        matches!(self.work, Some((_, Stage::Decoding)))
    }

    /// Takes the result of a decoding, unless nobody wants it any more.
    pub(crate) fn receive(&mut self, key: Key, decoded: Decoded) {
        if let Some((_, stage @ Stage::Decoding)) = self.work.as_mut().filter(|work| work.0 == key) {
            *stage = Stage::Decoded(decoded);
        }
    }

    /// Supplies the images that are cached, and does one step's share of the work on the next.
    pub(crate) fn advance(
        &mut self,
        scheduler: &mut Scheduler<B>,
        jobs: &mut Jobs,
        commands: &mpsc::Sender<Command>,
        outbox: &mut Outbox,
        counters: &mut Counters,
    ) -> std::result::Result<(), Failure> {
        if !self.reuse {
            self.cache.shrink_to(0);
        }
        counters.image_hits += self.supply(scheduler, jobs);
        let missing: Vec<_> =
            scheduler.missing_images().map(|(id, index)| (id, index, slot(jobs, id, index).key)).collect();
        self.work.take_if(|work| missing.iter().all(|&(.., key)| key != work.0));
        let Some(&(id, index, key)) = missing.first() else {
            scheduler.store().lend(self.budget.saturating_sub(self.cache.bytes()));
            return Ok(());
        };
        let (key, stage) = self.work.take().unwrap_or_else(|| (key, begin(slot(jobs, id, index), commands)));

        let wanting = missing.iter().filter(|&&(.., wanted)| wanted == key);
        let failure = |error| Failure(wanting.clone().map(|&(id, ..)| id).collect(), error);
        let mut encoding = match stage {
            Stage::Encoding(encoding) => encoding,
            Stage::Decoded(Err(problem)) => return Err(failure(Error(problem))),
            Stage::Decoded(Ok(image)) if scheduler.store().lend(0) && self.make_room(&image) => {
                Box::new(self.tower.start(image, self.piece_tokens))
            }
            waiting => {
                self.work = Some((key, waiting));
                return Ok(());
            }
        };
        let rows = self.run_pieces(&mut encoding, scheduler, counters).map_err(failure)?;
        for &(id, image, _) in wanting {
            let progress = ImageProgress { image, pieces_done: encoding.pieces_done(), pieces: encoding.plan().pieces };
            jobs.entry(id).and_modify(|job| job.report_encoding(progress, outbox));
        }
        match rows {
            None => self.work = Some((key, Stage::Encoding(encoding))),
            Some(rows) => {
                counters.encoded_images += 1;
                self.cache.insert(key, rows);
                self.supply(scheduler, jobs);
            }
        }
        Ok(())
    }

    /// Gives sequences the cached images that they lack, and returns how many that were.
    fn supply(&mut self, scheduler: &mut Scheduler<B>, jobs: &mut Jobs) -> u64 {
        let mut count = 0;
        loop {
            let cached = |(id, index)| Some((id, index, self.cache.get(slot(jobs, id, index).key)?));
            let found: Vec<_> = scheduler.missing_images().filter_map(cached).collect();
            if found.is_empty() {
                return count;
            }
            for (id, index, rows) in found {
                slot(jobs, id, index).rows = Some(rows);
                scheduler.supply_image(id);
                count += 1;
            }
        }
    }

    fn make_room(&mut self, image: &Image) -> bool {
        self.cache.shrink_to(self.budget.saturating_sub(self.tower.plan(image.grid, self.piece_tokens).peak_bytes))
    }

    /// Runs as many pieces as one step affords, and at least one. Gives the rows after the last.
    fn run_pieces(
        &self,
        encoding: &mut Encoding<B>,
        scheduler: &mut Scheduler<B>,
        counters: &mut Counters,
    ) -> Result<Option<Vec<f32>>> {
        let cost = encoding.plan().piece_tokens;
        for _ in 0..(self.piece_tokens / cost).max(1) {
            scheduler.charge(cost);
            counters.image_pieces += 1;
            if let Some(rows) = contain(|| self.tower.advance(&mut scheduler.store().runner.backend, encoding))? {
                return Ok(Some(rows));
            }
        }
        Ok(None)
    }
}

fn slot(jobs: &mut Jobs, id: SequenceId, index: usize) -> &mut Slot {
    &mut jobs.get_mut(&id).and_then(|job| job.images.as_mut()).expect("a sequence with images has them").slots[index]
}

/// The first stage of the work on an image.
fn begin<B: Encoder>(slot: &Slot, commands: &mpsc::Sender<Command>) -> Stage<B> {
    let decode = match &slot.image.pixels {
        Pixels::Decoded(image) => return Stage::Decoded(Ok(Arc::clone(image))),
        Pixels::Deferred(decode) => Arc::clone(decode),
    };
    let (key, grid, commands) = (slot.key, slot.image.grid, commands.clone());
    let thread = std::thread::Builder::new().name("russet-decode".into()).spawn(move || {
        let decoded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| decode()));
        let decoded = decoded.unwrap_or_else(|_| Err("decoding an image panicked".into())).and_then(|image| {
            if image.grid == grid { Ok(image) } else { Err("an image does not have the size that was stated".into()) }
        });
        commands.send(Command::Decoded(key, decoded)).ok();
    });
    thread.map_or_else(
        |error| Stage::Decoded(Err(format!("cannot start to decode an image: {error}"))),
        |_| Stage::Decoding,
    )
}
