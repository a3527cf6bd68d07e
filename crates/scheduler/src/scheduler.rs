//! Which sequences run, and how far, in each step.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;

use crate::cache::PrefixCache;
use crate::sequence::{Running, Sequence};
use crate::step::Plan;
use crate::{Request, SequenceId, Step, Store};

/// Computing this many tokens again costs less than keeping a state for them.
const SHORT_ITEM: usize = 16;

/// The budgets beside the store's own.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in a step. A longer prompt takes several steps.
    pub step_tokens: NonZeroUsize,
    /// The same for prompts with images, in place of `step_tokens`.
    pub image_step_tokens: NonZeroUsize,
    /// The most output rows in a step.
    pub step_outputs: NonZeroUsize,
    /// The most sequences that run at once.
    pub sequences: NonZeroUsize,
    /// The most states in the prefix cache. Zero turns off all reuse.
    pub cache_entries: usize,
}

/// Plans steps.
///
/// The caller runs each [`Step`], [`push`](Self::push)es the tokens that it generates, and [`finish`](Self::finish)es
/// each sequence. It may ask for one step ahead, before pushing the tokens of the last; spans then name those tokens as
/// [`Input::Pending`](crate::Input::Pending).
pub struct Scheduler<S: Store> {
    pub(crate) store: S,
    pub(crate) limits: Limits,
    pub(crate) cache: PrefixCache<S>,
    /// Oldest first.
    pub(crate) running: Vec<Running<S::State>>,
    /// Oldest first.
    pub(crate) waiting: VecDeque<Sequence>,
    pub(crate) paused: BTreeMap<SequenceId, Sequence>,
    /// Memory ran out, and no sequence has left since. Admitting one now would only get it preempted.
    pub(crate) stalled: bool,
    /// The tokens that the next step's prompts go without.
    pub(crate) charged: usize,
    /// Decoding took all of the last step.
    prompts_first: bool,
    steps: u64,
}

impl<S: Store> Scheduler<S> {
    /// A scheduler that owns every state of `store`.
    pub fn new(store: S, limits: Limits) -> Self {
        let cache = PrefixCache::new(limits.cache_entries);
        let (running, waiting, paused, stalled, charged, prompts_first, steps) = Default::default();
        Self { store, limits, cache, running, waiting, paused, stalled, charged, prompts_first, steps }
    }

    /// The store, to run steps on.
    pub fn store(&mut self) -> &mut S {
        &mut self.store
    }

    /// The number of sequences that hold memory.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Each of them, with its memory.
    pub fn states(&self) -> impl Iterator<Item = (SequenceId, S::State)> {
        self.running.iter().map(|running| (running.sequence.id, running.state))
    }

    /// The positions that they have computed, in all.
    pub fn running_tokens(&self) -> usize {
        self.running.iter().map(|running| running.computed).sum()
    }

    /// The number of sequences that wait for memory or a slot. [Paused](Self::pause) ones do not.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Queues a sequence under an id that is not in use.
    ///
    /// # Panics
    /// If the prompt is empty.
    pub fn add(&mut self, id: SequenceId, request: Request) {
        let sequence = Sequence::new(id, request);
        self.ask_for_points(sequence.reusable());
        self.wait(sequence);
    }

    /// Plans the next step. It has no spans if nothing can run until more is pushed, finished, added or supplied.
    pub fn schedule(&mut self) -> Step<S::State> {
        self.steps += 1;
        let mut plan = Plan::new(self.steps, self.limits, std::mem::take(&mut self.charged));
        self.keep_points();
        self.set_aside(&mut plan);
        self.make_room_for_image(&mut plan);
        self.make_room(&mut plan);
        // Decoding goes first. Where it would fill every step, it takes turns with the prompts.
        if std::mem::take(&mut self.prompts_first) {
            self.advance_prompts(&mut plan);
            self.advance_decoding(&mut plan);
        } else {
            self.advance_decoding(&mut plan);
            self.prompts_first = plan.is_full();
            self.advance_prompts(&mut plan);
        }
        plan.finish()
    }

    /// Appends a generated token, also a sequence's last. Like `finish` and `abort`, it ignores an unknown id.
    pub fn push(&mut self, id: SequenceId, token: u32) {
        self.sequence(id).into_iter().for_each(|sequence| sequence.tokens.push(token));
    }

    /// While a sequence is held, its newest token is not computed, so it has no output. The others go on.
    pub fn hold(&mut self, id: SequenceId, held: bool) {
        self.sequence(id).into_iter().for_each(|sequence| sequence.held = held);
    }

    /// Removes a sequence that is complete or cancelled. What it computed stays in the prefix cache, unless it
    /// generates nothing and adds only a few tokens to what is there.
    pub fn finish(&mut self, id: SequenceId) {
        match self.remove(id) {
            Some(running) if self.is_short_item(&running.sequence) => self.store.release(running.state),
            Some(running) => drop(self.retire(running)),
            None => {}
        }
    }

    /// Scoring sends hundreds of these at once. Keeping each would push every conversation out of the cache.
    fn is_short_item(&self, sequence: &Sequence) -> bool {
        let whole = sequence.prefix(sequence.tokens.len());
        let is_nearly_all = |cached: usize| whole.tokens.len() - cached <= SHORT_ITEM.min(cached);
        // Others may have waited for what it computed.
        let is_awaited = |cached| self.waiting.iter().any(|waiting| waiting.shares(whole, cached).is_some());
        let hit = sequence.only_reads.then(|| self.cache.find(&self.store, whole)).flatten();
        hit.is_some_and(|hit| is_nearly_all(hit.position) && !is_awaited(hit.position))
    }

    /// Removes a sequence whose memory cannot be trusted.
    pub fn abort(&mut self, id: SequenceId) {
        if let Some(running) = self.remove(id) {
            self.store.release(running.state);
        }
    }

    /// Releases everything in the prefix cache.
    pub fn clear_cache(&mut self) {
        self.cache.clear(&mut self.store);
    }

    /// Reserves what each running sequence could compute now, at the cost of the cache and then of the youngest.
    fn make_room(&mut self, plan: &mut Plan<S::State>) {
        let mut index = 0;
        while let Some(running) = self.running.get(index) {
            let (id, gap) = (running.sequence.id, running.gap(plan.number));
            if gap == 0 || self.reserve(running.state, running.computed + gap) {
                index += 1;
            } else if self.running.len() == 1 {
                self.abort(id);
                plan.step.too_long.push(id);
            } else if let Some(youngest) = self.running.pop() {
                self.preempt(youngest, plan);
            }
        }
    }

    pub(crate) fn preempt(&mut self, running: Running<S::State>, plan: &mut Plan<S::State>) {
        let sequence = self.retire(running);
        plan.step.preempted.push(sequence.id);
        self.wait(sequence);
        self.stalled = true;
    }

    /// Gives one token to each sequence that lacks only one; first to those that have waited longest.
    fn advance_decoding(&mut self, plan: &mut Plan<S::State>) {
        let mut decoding: Vec<_> = self.running.iter_mut().filter(|running| running.gap(plan.number) == 1).collect();
        decoding.sort_by_key(|running| running.last_step);
        for running in decoding {
            if !plan.is_full() {
                running.advance(plan, 1);
            }
        }
    }

    fn advance_prompts(&mut self, plan: &mut Plan<S::State>) {
        for running in &mut self.running {
            if running.gap(plan.number) > 1 {
                running.advance(plan, plan.room_for(&running.sequence));
            }
        }
        // A sequence that was preempted just now may still lack its pending token.
        if plan.step.preempted.is_empty() {
            self.admit(plan);
        }
    }

    /// Reserves, evicting from the cache as needed.
    pub(crate) fn reserve(&mut self, state: S::State, length: usize) -> bool {
        while !self.store.reserve(state, length) {
            if !self.cache.evict(&mut self.store) {
                return false;
            }
        }
        true
    }

    /// Moves a sequence's state to the cache. A position whose token was never pushed is left out.
    pub(crate) fn retire(&mut self, running: Running<S::State>) -> Sequence {
        let Running { sequence, state, computed, .. } = running;
        self.cache.insert(&mut self.store, sequence.prefix(computed.min(sequence.tokens.len())), state);
        sequence
    }

    /// Forgets a sequence, and returns it if it was running.
    fn remove(&mut self, id: SequenceId) -> Option<Running<S::State>> {
        self.paused.remove(&id);
        self.take_waiting(id);
        let index = self.find_running(id).ok()?;
        self.stalled = false;
        Some(self.running.remove(index))
    }

    pub(crate) fn take_waiting(&mut self, id: SequenceId) -> Option<Sequence> {
        let index = self.find_waiting(id).ok()?;
        self.stalled &= index > 0;
        self.waiting.remove(index)
    }

    fn sequence(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        match self.find_running(id) {
            Ok(index) => Some(&mut self.running[index].sequence),
            Err(_) => self.find_waiting(id).ok().map(|index| &mut self.waiting[index]).or(self.paused.get_mut(&id)),
        }
    }

    pub(crate) fn wait(&mut self, sequence: Sequence) {
        self.waiting.insert(self.waiting.partition_point(|other| other.id < sequence.id), sequence);
    }

    pub(crate) fn index(&self, id: SequenceId) -> usize {
        self.find_running(id).expect("the sequence is running")
    }

    pub(crate) fn find_running(&self, id: SequenceId) -> Result<usize, usize> {
        self.running.binary_search_by_key(&id, |running| running.sequence.id)
    }

    fn find_waiting(&self, id: SequenceId) -> Result<usize, usize> {
        self.waiting.binary_search_by_key(&id, |sequence| sequence.id)
    }
}
