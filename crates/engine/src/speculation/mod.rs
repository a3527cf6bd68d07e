//! Guessing tokens, for the ordinary step to verify.
//!
//! Once a step is planned, each drafter makes an [`Offer`] for each decoding sequence, the measured [`Timings`] turn
//! those into [`Order`]s, and the drafters fill them. Nothing here can change an answer: a draft is kept only if the
//! sequence's own sampler picks it.

mod costs;
mod depth;
mod lookup;
mod model;
mod options;
mod rate;
mod rounds;

use std::time::Instant;

use russet_kernels::{Backend, Result};

use self::depth::{Offer, Timings};
use self::lookup::Lookup;
pub(crate) use self::model::DraftModel;
pub use self::options::{DraftCounts, Drafter, MAX_DRAFTS, Mtp, Speculation};
use self::rate::Rate;
use self::rounds::{Chain, Rounds};
use crate::Counters;
use crate::device::{Scheduler, Step};
use crate::job::Jobs;

/// The chance that a head's or a model's draft is right, before any has been tried.
const MODEL_PRIOR: f64 = 0.8;
/// What is left of their record after a token without them, so that a drafter that was dropped is tried again.
const IDLE_MEMORY: f64 = 0.98;

/// What the drafters know of one sequence.
#[derive(Debug, Default)]
pub(crate) struct History {
    lookup: Lookup,
    /// That of the head or the draft model.
    model: Rate,
    /// Whose drafts the running step verifies.
    verifying: Option<Drafter>,
}

impl History {
    /// Records what became of the drafts of a span, if it had any.
    pub(crate) fn record(&mut self, drafted: usize, accepted: usize, counters: &mut Counters) {
        let drafter = self.verifying.take();
        match drafter {
            None => {}
            Some(Drafter::Grammar) => counters.grammar.record(drafted, accepted),
            Some(Drafter::Lookup) => counters.lookup.record(drafted, accepted),
            Some(Drafter::Mtp) => counters.mtp.record(drafted, accepted),
            Some(Drafter::Model) => counters.draft_model.record(drafted, accepted),
        }
        if let None | Some(Drafter::Grammar | Drafter::Lookup) = drafter {
            self.model.fade(IDLE_MEMORY);
        } else {
            (0..drafted.min(accepted + 1)).for_each(|draft| self.model.record(draft < accepted));
        }
    }
}

/// Drafts to add to one span of a step.
#[derive(Clone, Copy, Debug)]
struct Order {
    span: usize,
    drafter: Drafter,
    depth: usize,
}

pub(crate) struct Speculator {
    options: Speculation,
    /// The drafter that has weights, if there is one.
    model: Option<Drafter>,
    timings: Timings,
    /// When the last step ended, moved on by the drafters' time since; `None` after other work or none.
    lap_start: Option<Instant>,
}

impl Speculator {
    pub(crate) fn new(options: Speculation, model: Option<Drafter>) -> Self {
        Self { options, model, timings: Timings::default(), lap_start: None }
    }

    /// Whether the step after `in_flight` is likely to gain more from drafts than from being submitted ahead.
    pub(crate) fn wants_tokens<B: Backend>(&self, in_flight: &Step, scheduler: &Scheduler<B>, jobs: &mut Jobs) -> bool {
        !self.plan(in_flight, scheduler, jobs, 1).is_empty()
    }

    /// Adds the drafts that pay to `step`, which was not planned ahead. After an error, the step has failed.
    pub(crate) fn draft<B: Backend>(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler<B>,
        jobs: &mut Jobs,
        counters: &mut Counters,
    ) -> Result<()> {
        let mut orders = self.plan(step, scheduler, jobs, 0);
        orders.retain_mut(|order| {
            order.depth = scheduler.reserve_drafts(step, order.span, order.depth);
            order.depth > 0
        });
        let (modelled, looked_up): (Vec<_>, Vec<_>) =
            orders.iter().partition(|order| Some(order.drafter) == self.model);
        let look_up = |order: &Order| {
            let id = step.spans[order.span].id;
            match order.drafter {
                Drafter::Grammar => jobs[&id].guide.forced()[..order.depth].to_vec(),
                _ => jobs[&id].history.lookup.drafts(scheduler.tokens(id), order.depth),
            }
        };
        let mut drafts: Vec<_> = looked_up.iter().map(look_up).collect();
        drafts.extend(self.run_model(&modelled, step, scheduler, jobs, counters)?);

        for (order, drafts) in looked_up.iter().chain(&modelled).zip(drafts).filter(|(_, drafts)| !drafts.is_empty()) {
            scheduler.add_drafts(step, order.span, &drafts);
            jobs.entry(step.spans[order.span].id).and_modify(|job| job.history.verifying = Some(order.drafter));
        }
        Ok(())
    }

    /// Measures a step that has just been collected.
    pub(crate) fn lap(&mut self, step: &Step) {
        self.timings.steps.age();
        self.timings.rounds.age();
        if let Some(start) = self.lap_start.replace(Instant::now()).filter(|_| only_decodes(step)) {
            self.timings.steps.record(step.rows(), start.elapsed().as_secs_f64());
        }
    }

    /// Says that the time since the last step did not all go into the next.
    pub(crate) fn interrupt(&mut self) {
        self.lap_start = None;
    }

    /// The drafts that pay in a step like `step`, once each sequence has `unseen` tokens more than are known now.
    fn plan<B: Backend>(&self, step: &Step, scheduler: &Scheduler<B>, jobs: &mut Jobs, unseen: usize) -> Vec<Order> {
        let Speculation { lookup, max_drafts, fixed_depth, .. } = self.options;
        // A gain can be judged only against the plain step, so that is measured first, and again now and then.
        if max_drafts == 0 || (!fixed_depth && only_decodes(step) && !self.timings.steps.knows(step.rows())) {
            return Vec::new();
        }
        // For each sequence: what costs nothing to draft, and what would be right most often.
        let (mut free, mut best) = (Vec::new(), Vec::new());
        for (index, span) in step.spans.iter().enumerate() {
            let depth = scheduler.draft_limit(span).saturating_sub(unseen).min(max_drafts);
            let Some(job) = jobs.get_mut(&span.id).filter(|_| depth > 0) else { continue };
            if lookup {
                job.history.lookup.follow(scheduler.tokens(span.id));
            }
            // Forced tokens are certain, and cost nothing.
            if let depth @ 1.. = job.guide.forced().len().min(depth) {
                let order = Order { span: index, drafter: Drafter::Grammar, depth };
                let forced = (order, Offer::new(std::iter::repeat_n(1.0, depth), false));
                best.push(forced.clone());
                free.push(forced);
                continue;
            }
            let mut chances = job.history.lookup.chances().peekable();
            let matches = chances.peek().is_some();
            // The match must also last through the unseen tokens.
            let lasts: f64 = chances.by_ref().take(unseen).product();
            let chances = chances.next().map(|first| first * lasts).into_iter().chain(chances);
            let order = Order { span: index, drafter: Drafter::Lookup, depth };
            let looked_up = (order, Offer::new(chances.take(depth), false));
            let modelled = self.model.map(|drafter| {
                let chances = std::iter::repeat_n(job.history.model.chance(MODEL_PRIOR), depth);
                (Order { drafter, ..order }, Offer::new(chances, true))
            });
            let beats = |offer: &Offer| if fixed_depth { !matches } else { offer.worth() > looked_up.1.worth() };
            best.extend(modelled.filter(|(_, offer)| beats(offer)).or_else(|| matches.then(|| looked_up.clone())));
            free.extend(matches.then_some(looked_up));
        }
        if fixed_depth {
            return best.into_iter().map(|(order, _)| order).collect();
        }
        let (free, best) = (self.choose(&free, step), self.choose(&best, step));
        if best.1 > free.1 { best.0 } else { free.0 }
    }

    /// The orders that pay, cut to their best depths, and the speed-up that they promise.
    fn choose(&self, choices: &[(Order, Offer)], step: &Step) -> (Vec<Order>, f64) {
        let offers: Vec<_> = choices.iter().map(|(_, offer)| offer).collect();
        let (depths, gain) = self.timings.choose(&offers, step.rows(), step.spare_rows);
        let orders = choices.iter().zip(depths).map(|((order, _), depth)| Order { depth, ..*order });
        (orders.filter(|order| order.depth > 0).collect(), gain)
    }

    /// The drafts of the head or the draft model for each of `orders`.
    fn run_model<B: Backend>(
        &mut self,
        orders: &[Order],
        step: &Step,
        scheduler: &mut Scheduler<B>,
        jobs: &Jobs,
        counters: &mut Counters,
    ) -> Result<Vec<Vec<u32>>> {
        let started = Instant::now();
        let (device, sequences) = scheduler.store_and_tokens(orders.iter().map(|order| step.spans[order.span].id));
        let chains = orders.iter().zip(&sequences).map(|(order, tokens)| {
            let (span, start) = (&step.spans[order.span], tokens.len() - 1);
            let coordinate = jobs[&span.id].images.as_ref().map_or(start, |images| images.coordinate(start));
            Chain { state: span.state, tokens: vec![tokens[start]], start, coordinate, depth: order.depth }
        });
        let mut chains: Vec<_> = chains.collect();
        let costs = &mut self.timings.rounds;
        match &mut device.draft_model {
            Some(model) => {
                let count = &mut counters.draft_model_steps;
                model.draft(&mut chains, &sequences, &mut Rounds { costs, count })?;
            }
            None => {
                let count = &mut counters.tentative_steps;
                Rounds { costs, count }.extend(&mut device.runner, &mut chains, true)?;
            }
        }
        self.lap_start = self.lap_start.map(|start| start + started.elapsed());
        // A draft model may have more padding in its vocabulary.
        let is_token = |&token: &u32| (token as usize) < device.runner.vocab_size;
        Ok(chains.into_iter().map(|chain| chain.tokens.into_iter().skip(1).take_while(is_token).collect()).collect())
    }
}

fn only_decodes(step: &Step) -> bool {
    step.spans.iter().all(|span| span.positions.len() == 1 + span.drafts && span.outputs > 0)
}
