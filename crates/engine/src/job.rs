//! One request on the engine's thread: from its output rows to its events.

use std::collections::BTreeMap;
use std::error::Error;
use std::ops::Range;
use std::sync::Arc;

use russet_kernels::{Backend, NO_TOKEN};
use russet_sampling::{Draw, LogprobParams, NotFinite, Sampler, Scratch, TokenLogprobs};
use russet_scheduler::SequenceId;

use crate::guide::Guide;
use crate::images::{Keys, PromptImages};
use crate::outbox::{Address, Outbox};
use crate::runner::{Rows, Runner};
use crate::speculation::History;
use crate::{Capabilities, Counters, DraftCounts, Event, FinishReason, ImageProgress, Request};

pub(crate) type Jobs = BTreeMap<SequenceId, Job>;

/// Why one request cannot go on.
pub(crate) type Failure = Box<dyn Error + Send + Sync>;

/// What a span did for a request.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) tokens: Vec<u32>,
    /// How many of them had been drafted.
    pub(crate) accepted: usize,
    pub(crate) finish: Option<FinishReason>,
}

pub(crate) struct Job {
    pub(crate) address: Address,
    pub(crate) preemptions: usize,
    /// Whether it stands aside, without a place in the queue, until its reader catches up.
    pub(crate) paused: bool,
    pub(crate) images: Option<PromptImages>,
    pub(crate) history: History,
    pub(crate) guide: Guide,
    prompt: Arc<[u32]>,
    max_tokens: usize,
    sampler: Sampler,
    logprobs: Option<LogprobParams>,
    /// For the outputs before the prompt's last position, if there are any.
    prompt_logprobs: LogprobParams,
    cached: usize,
    /// The furthest progress reported. Recomputing after a preemption reports none.
    processed: usize,
    drafts: DraftCounts,
}

impl Job {
    /// The job, and what the scheduler needs to know of it.
    pub(crate) fn new(
        request: Request,
        address: Address,
        guide: Guide,
        capabilities: &Capabilities,
        keys: &mut Keys,
    ) -> (Self, russet_scheduler::Request) {
        let partition = request.partition();
        let Request { prompt, max_tokens, sampling, logprobs, prompt_logprobs, resume_points, images, .. } = request;
        // The logits at a position score the token after it.
        let first_output = prompt_logprobs.as_ref().map(|scored| scored.start.saturating_sub(1));
        let mut sequence = russet_scheduler::Request {
            prompt: prompt.to_vec(),
            max_tokens,
            first_output,
            resume_points,
            images: vec![],
            partition,
        };
        let vision = capabilities.vision.as_ref().filter(|_| !images.is_empty());
        let job = Self {
            address,
            preemptions: 0,
            paused: false,
            images: vision.map(|vision| PromptImages::new(vision, images, keys, &mut sequence)),
            history: History::default(),
            guide,
            sampler: Sampler::new(sampling, &prompt, capabilities.vocab_size),
            prompt,
            max_tokens,
            logprobs,
            prompt_logprobs: prompt_logprobs.unwrap_or_default().params,
            cached: 0,
            processed: 0,
            drafts: DraftCounts::default(),
        };
        (job, sequence)
    }

    /// Reports that the request starts to run, with `cached` tokens reused.
    pub(crate) fn start(&mut self, cached: usize, outbox: &mut Outbox, counters: &mut Counters) {
        counters.prompt_tokens += self.prompt.len() as u64;
        counters.cache_hits += u64::from(cached > 0);
        counters.cached_tokens += cached as u64;
        self.cached = cached;
        self.report_progress(cached, outbox);
    }

    /// Reports work on an image, unless the prompt is only being recomputed.
    pub(crate) fn report_encoding(&self, progress: ImageProgress, outbox: &mut Outbox) {
        let Self { cached, processed, .. } = *self;
        if processed < self.prompt.len() {
            outbox.post(&self.address, Event::Progress { cached, processed, encoding: Some(progress) });
        }
    }

    /// Lets go of the images that lie before `position`.
    pub(crate) fn release_images(&mut self, position: usize) {
        self.images.iter_mut().for_each(|images| images.release_before(position));
    }

    /// How to pick the token of the output at `position`, if the host has no other use for its logits.
    pub(crate) fn plain_draw(&self, position: usize) -> Option<Draw> {
        let generated = (position + 1).checked_sub(self.prompt.len())?;
        self.sampler.plain_draw(generated).filter(|_| self.logprobs.is_none() && self.guide.leaves_free(generated))
    }

    /// Reports the prompt tokens that a span has predicted, and takes their rows from its `rows`, of which there is one
    /// for each position in `outputs`.
    pub(crate) fn score_prompt<B: Backend>(
        &self,
        outputs: Range<usize>,
        rows: &mut Rows<'_>,
        runner: &Runner<B>,
        outbox: &mut Outbox,
    ) -> Result<(), Failure> {
        let scored = self.prompt.get(outputs.start + 1..self.prompt.len().min(outputs.end + 1)).unwrap_or_default();
        if let (Rows::Logits(logits, width), false) = (rows.split_off(scored.len()), scored.is_empty()) {
            let (params, rows) = (&self.prompt_logprobs, logits.chunks_exact(width).zip(scored).collect());
            let scores = runner.share(rows, |(logits, &token), scratch| params.score(logits, token, scratch));
            outbox.post(&self.address, Event::PromptLogprobs(scores.into_iter().collect::<Result<_, _>>()?));
        }
        Ok(())
    }

    /// Takes the rest of the rows of that span, which ended with `drafts`.
    pub(crate) fn absorb(
        &mut self,
        outputs: Range<usize>,
        drafts: &[u32],
        rows: Rows<'_>,
        scratch: &mut Scratch,
        outbox: &mut Outbox,
    ) -> Result<Outcome, Failure> {
        let length = self.prompt.len();
        if length.min(outputs.end) > self.processed {
            self.report_progress(length.min(outputs.end), outbox);
        }
        if outputs.is_empty() || outputs.end < length {
            return Ok(Outcome::default());
        }
        if self.max_tokens == 0 {
            if let (Some(params), Rows::Logits(logits, _)) = (&self.logprobs, rows) {
                outbox.post(&self.address, Event::NextLogprobs(params.alternatives(logits, scratch)?));
            }
            return Ok(Outcome { finish: Some(FinishReason::Length), ..Outcome::default() });
        }
        self.generate(drafts, rows, scratch, outbox)
    }

    /// Samples one row after another, for as long as each gives the draft that the next was computed from, and
    /// the next one's mask is known.
    fn generate(
        &mut self,
        drafts: &[u32],
        mut rows: Rows<'_>,
        scratch: &mut Scratch,
        outbox: &mut Outbox,
    ) -> Result<Outcome, Failure> {
        let mut outcome = Outcome::default();
        self.drafts.record(drafts.len(), 0);
        while outcome.finish.is_none() && outcome.accepted == outcome.tokens.len() && !self.guide.is_waiting() {
            let (token, logprobs) = self.choose(rows.split_off(1), scratch)?;
            if drafts.get(outcome.accepted) == Some(&token) {
                outcome.accepted += 1;
                self.drafts.accepted += 1;
            }
            outcome.tokens.push(token);
            self.sampler.push(token);
            outbox.post(&self.address, Event::Token { token, logprobs, drafts: self.drafts });
            outcome.finish = if self.sampler.is_stop(token) {
                Some(FinishReason::Stop(token))
            } else {
                self.guide.push(token)?;
                self.finish()
            };
        }
        Ok(outcome)
    }

    /// Why the newest token, which is no stop token, is the last. That is not known while the guide is waiting.
    pub(crate) fn finish(&self) -> Option<FinishReason> {
        let is_full = self.sampler.generated() == self.max_tokens && !self.guide.is_waiting();
        self.guide.is_complete().then_some(FinishReason::Complete).or(is_full.then_some(FinishReason::Length))
    }

    fn choose(&self, row: Rows<'_>, scratch: &mut Scratch) -> Result<(u32, Option<TokenLogprobs>), Failure> {
        match row {
            Rows::Tokens([NO_TOKEN]) => Err(NotFinite.into()),
            Rows::Tokens(tokens) => Ok((tokens[0], None)),
            Rows::Logits(logits, _) => {
                let mask = self.guide.mask();
                if mask.is_some_and(|mask| !self.sampler.can_sample(mask)) {
                    let problem = "`allowed_token_ids` or `min_tokens` rules out every token that may come next";
                    return Err(format!("{problem} under the grammar or the thinking budget").into());
                }
                let token = self.sampler.sample_within(mask, logits, scratch)?;
                Ok((token, self.logprobs.as_ref().map(|params| params.score(logits, token, scratch)).transpose()?))
            }
        }
    }

    fn report_progress(&mut self, processed: usize, outbox: &mut Outbox) {
        self.processed = processed;
        outbox.post(&self.address, Event::Progress { cached: self.cached, processed, encoding: None });
    }
}
