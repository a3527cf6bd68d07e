//! The event stream of an admitted request.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, Stream};

use crate::choice::ChoiceState;
use crate::deadline::{Deadline, Stamped};
use crate::metrics::Ending;
use crate::request_log::Work;
use crate::timeline::Timeline;
use crate::validate::Plan;
use crate::{Delivery, Error, ErrorKind, Event, EventKind, RequestLog, Service, Usage};

/// The events of one request. It ends after the last choice's [`EventKind::Finish`], or after an error, which ends
/// every choice. Dropping it cancels the request within a step.
pub struct Generation {
    /// It holds the engine's events. `None` once the stream has ended.
    deadline: Option<Deadline>,
    choices: Vec<ChoiceState>,
    /// What is left to yield of the last engine event, which was for the choice `current`.
    ready: VecDeque<EventKind>,
    current: usize,
    unfinished: usize,
    /// Kept as a running total, since a stream may report it with every token.
    usage: Usage,
    /// Events that waited for their prompt's scores, and come before any more of the engine's.
    released: VecDeque<(usize, Stamped)>,
    id: String,
    log: RequestLog,
    service: Service,
    _delivery: Delivery,
}

impl Generation {
    pub(crate) fn new(
        service: Service,
        log: RequestLog,
        plans: Vec<Plan>,
        timeline: &Timeline,
        deadline: Deadline,
        delivery: Delivery,
    ) -> Self {
        let usage = Usage { prompt_tokens: plans.iter().map(|plan| plan.prompt.len()).sum(), ..Usage::default() };
        let vocabulary = service.0.text.tokenizer.vocabulary();
        let choices = plans.into_iter().map(Arc::new).enumerate().flat_map(|(prompt, plan)| {
            let choices = 0..plan.choices;
            choices.map(move |choice| {
                ChoiceState::new(Arc::clone(&plan), prompt, choice == 0, Arc::clone(vocabulary), timeline.clone())
            })
        });
        let (ready, released) = Default::default();
        let choices: Vec<_> = choices.collect();
        Self {
            deadline: Some(deadline),
            unfinished: choices.len(),
            usage,
            choices,
            ready,
            current: 0,
            released,
            id: log.id(),
            log,
            service,
            _delivery: delivery,
        }
    }

    /// The id in the request's log line: the client's, or 32 random hexadecimal digits.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How many choices there are, over all prompts.
    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// Which of the request's prompts a choice continues.
    pub fn prompt_index(&self, choice: usize) -> usize {
        self.choices[choice].prompt_index
    }

    /// The token ids of a choice's prompt.
    pub fn prompt_token_ids(&self, choice: usize) -> &Arc<[u32]> {
        &self.choices[choice].plan.prompt
    }

    /// One choice's counts so far.
    pub fn choice_usage(&self, choice: usize) -> Usage {
        self.choices[choice].usage
    }

    /// The request's counts so far, with each prompt counted once.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Event>, Error>> {
        loop {
            let Some(deadline) = &mut self.deadline else { return Poll::Ready(Ok(None)) };
            if let Some(kind) = self.ready.pop_front() {
                if let EventKind::Finish(_) = kind {
                    // The engine knows nothing of stop strings, and may be some tokens ahead.
                    deadline.cancel(self.current);
                }
                return Poll::Ready(Ok(Some(Event { choice: self.current, kind })));
            }
            if self.unfinished == 0 {
                return Poll::Ready(Ok(None));
            }
            let received = match self.released.pop_front() {
                Some(released) => Some(released),
                None => ready!(deadline.poll_event(context))?,
            };
            let Some((choice, event)) = received else { return Poll::Ready(Ok(None)) };
            if let Err(message) = self.translate(choice, event) {
                let has_stopped = !self.service.0.engine.is_healthy();
                return Poll::Ready(Err(if has_stopped { Error::stopped() } else { Error::internal(&*message) }));
            }
        }
    }

    /// Lets go of the engine, and accounts for the request. Only the first call counts.
    fn end(&mut self, error: Option<&Error>) {
        if self.deadline.take().is_none() {
            return;
        }
        let metrics = &self.service.0.metrics;
        let has_failed = error.is_some_and(|error| error.kind() == ErrorKind::Internal || *error == Error::stopped());
        (0..self.unfinished).for_each(|_| metrics.count_ending(if has_failed { Ending::Error } else { Ending::Abort }));
        for siblings in self.choices.chunk_by(|one, next| one.prompt_index == next.prompt_index) {
            let longest = siblings.iter().map(|choice| choice.usage.completion_tokens).max();
            if let Some(longest) = longest.filter(|_| siblings.iter().all(ChoiceState::is_finished)) {
                metrics.longest_output.observe(longest as f64);
            }
        }
        let soonest = |time: fn(&Timeline) -> _| self.choices.iter().filter_map(|choice| time(&choice.timeline)).min();
        let (queue_time, first_token_time) = (soonest(Timeline::queue_time), soonest(Timeline::first_token_time));
        let work = Work { choices: self.choices(), usage: self.usage, queue_time, first_token_time };
        self.log.set_work(work, self.unfinished == 0);
        error.inspect(|error| self.log.set_error(error));
    }

    fn translate(&mut self, choice: usize, event: Stamped) -> Result<(), Arc<str>> {
        self.current = choice;
        let state = &mut self.choices[choice];
        let before = state.usage;
        state.translate(event, &mut self.ready)?;
        let (total, after) = (&mut self.usage, state.usage);
        total.cached_tokens += if state.leads { after.cached_tokens - before.cached_tokens } else { 0 };
        total.completion_tokens += after.completion_tokens - before.completion_tokens;
        total.reasoning_tokens = total.reasoning_tokens + after.reasoning_tokens - before.reasoning_tokens;
        total.drafted_tokens += after.drafted_tokens - before.drafted_tokens;
        total.accepted_tokens += after.accepted_tokens - before.accepted_tokens;
        self.unfinished -= usize::from(matches!(self.ready.back(), Some(EventKind::Finish(_))));
        if let (true, Some(EventKind::Prompt(prompt))) = (state.leads && state.plan.choices > 1, self.ready.front()) {
            let prompt = Arc::new(prompt.clone());
            for sibling in choice + 1..choice + state.plan.choices {
                let held = self.choices[sibling].adopt_prompt(&prompt);
                self.released.extend(held.into_iter().map(|event| (sibling, event)));
            }
        }
        Ok(())
    }
}

impl Stream for Generation {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = ready!(self.poll_event(context)).transpose();
        match &item {
            Some(Ok(_)) => {}
            Some(Err(error)) => self.end(Some(error)),
            None => self.end(None),
        }
        Poll::Ready(item)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // Its time may have run out while nobody read it.
        let error = self.deadline.as_mut().filter(|_| self.unfinished > 0).and_then(FutureExt::now_or_never);
        self.end(error.as_ref());
    }
}
