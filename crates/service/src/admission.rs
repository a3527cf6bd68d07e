//! A request's way to the engine: measure, download, validate, compile grammars, decode images, submit.

use std::sync::Arc;
use std::time::Duration;

use russet_engine::SubmitError;
use tokio::sync::watch;

use crate::budget::{Budget, Share};
use crate::deadline::Deadline;
use crate::images::Gallery;
use crate::pool::Pool;
use crate::service::Loaded;
use crate::size::Size;
use crate::timeline::Timeline;
use crate::validate::Validated;
use crate::{Delivery, Error, ErrorKind, Generation, Request, RequestLog, Service, limits, offload_if};

/// How many large requests are rendered and tokenized at once. The cores are the kernels' too.
const PREPARING_THREADS: usize = 2;

/// Where requests wait to be prepared. A small one without a grammar never waits, and takes no place.
pub(crate) struct Lobby {
    places: Budget,
    pool: Pool,
    /// Room for the replies, which is taken before a request leaves.
    replies: Budget,
    /// Has a receiver for each request that is being prepared, and for each [`Delivery`].
    pub(crate) visitors: watch::Sender<()>,
}

impl Lobby {
    pub(crate) fn new(places: usize) -> Self {
        let places = Budget::new(places, "too many requests are waiting to be prepared; try again shortly");
        let replies = Budget::new(limits::REPLY_VALUES, "too many large replies are under way; try again shortly");
        let replies = replies.with_allowance(limits::FREE_REPLY_VALUES);
        Self { places, pool: Pool::new(PREPARING_THREADS), replies, visitors: watch::Sender::default() }
    }
}

/// One request before its admission.
pub(crate) struct Preparation<'a> {
    loaded: &'a Arc<Loaded>,
    size: Size,
    place: Option<Share>,
    /// For what it comes to hold beyond its own text: downloads and token ids.
    memory: Share,
}

impl<'a> Preparation<'a> {
    pub(crate) fn new(service: &'a Service, size: Size) -> Result<Self, Error> {
        size.check(service.info().context_length)?;
        let memory = service.0.intake.budget.empty_share();
        let mut preparation = Self { loaded: &service.0, size, place: None, memory };
        if !preparation.size.is_small() {
            preparation.take_place()?;
        }
        Ok(preparation)
    }

    fn take_place(&mut self) -> Result<(), Error> {
        if self.place.is_none() {
            self.place = Some(self.loaded.lobby.places.take(1)?);
        }
        Ok(())
    }

    /// Takes room for a reply of that many `values`.
    pub(crate) fn reserve(&self, values: usize) -> Result<Share, Error> {
        self.loaded.lobby.replies.take(values)
    }

    /// Downloads the images that the request links to.
    pub(crate) async fn gallery(&mut self) -> Result<Gallery, Error> {
        let (sources, field) = (std::mem::take(&mut self.size.images), self.size.image_field);
        if sources.is_empty() {
            return Ok(Gallery::default());
        }
        self.loaded.images(field)?.fetch(sources, field, |bytes| self.memory.grow(bytes)).await
    }

    /// Does `work` at once when the request is small, and otherwise where it holds up no other stream.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Loaded) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if self.size.is_small() {
            return work(self.loaded);
        }
        let loaded = Arc::clone(self.loaded);
        self.loaded.lobby.pool.run(move || work(&loaded)).await
    }
}

impl Service {
    /// Validates and admits the request that `build` makes, which has `size`.
    pub(crate) async fn admit(
        &self,
        log: &RequestLog,
        size: Size,
        timeout: Option<Duration>,
        build: impl FnOnce(&Loaded) -> Result<Request, Error> + Send + 'static,
    ) -> Result<Generation, Error> {
        let admission = async {
            let mut preparation = Preparation::new(self, size)?;
            // Clients that retry a large request would otherwise have it tokenized each time.
            if !preparation.size.is_small() && self.0.engine.is_full() {
                return Err(self.0.refusal(SubmitError::QueueFull));
            }
            let gallery = preparation.gallery().await?;
            let mut request = preparation.run(|loaded| Validated::new(build(loaded)?, gallery, loaded)).await?;
            preparation.memory.grow(request.plans.iter().map(|plan| size_of_val(&*plan.prompt)).sum())?;
            let room = preparation.reserve(request.reply_values)?;
            if request.has_grammars() {
                preparation.take_place()?;
                request.compile_grammars(&self.0).await?;
            }
            if let Some(images) = &self.0.images {
                images.decode(&mut request, &self.0.engine).await?;
            }
            let (Validated { sequences, plans, .. }, loaded) = (request, Arc::clone(&self.0));
            let timeline = Timeline::new(Arc::clone(&loaded.metrics), log.arrived());
            // This reads every token, but is too quick to wait for the pool again.
            let submit = move || loaded.engine.submit(sequences).map_err(|error| loaded.refusal(error));
            Ok(((offload_if(!preparation.size.is_small(), submit).await?, plans, timeline), room))
        };
        let ((events, plans, timeline), deadline, delivery) = self.attend(log, timeout, admission).await?;
        deadline.watch(events);
        Ok(Generation::new(self.clone(), log.clone(), plans, &timeline, deadline, delivery))
    }

    /// Does `work` unless the service is unhealthy, and gives it up at the deadline. It also gives its reply's room.
    pub(crate) async fn attend<T>(
        &self,
        log: &RequestLog,
        timeout: Option<Duration>,
        work: impl Future<Output = Result<(T, Share), Error>>,
    ) -> Result<(T, Deadline, Delivery), Error> {
        // In this order, a shutdown either refuses the request or waits for it.
        let visit = self.0.lobby.visitors.subscribe();
        self.health()?;
        let mut deadline = Deadline::new(timeout.into_iter().chain(self.0.timeout).min(), self.0.phase.subscribe());
        let result = tokio::select! {
            biased;
            error = &mut deadline => Err(error),
            result = work => result,
        };
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Overloaded) {
            self.0.metrics.refusals.inc();
        }
        let (result, room) = result?;
        let delivery = Delivery::new(visit, room);
        log.set_delivery(delivery.clone());
        Ok((result, deadline, delivery))
    }
}

impl Loaded {
    fn refusal(&self, error: SubmitError) -> Error {
        Error::from(error).retried_after(self.metrics.pace.retry_hint(self.engine.counters().running))
    }
}
