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
use crate::{Claim, Error, ErrorKind, Generation, Request, RequestLog, Service};

/// How many large requests are rendered and tokenized at once. The cores are the kernels' too.
const PREPARING_THREADS: usize = 2;

/// Where requests wait to be prepared. A small one without a grammar never waits, and takes no place.
pub(crate) struct Lobby {
    places: Budget,
    pool: Pool,
    /// How many requests are on their way to the engine, small ones included: one receiver each.
    pub(crate) visitors: watch::Sender<()>,
}

impl Lobby {
    pub(crate) fn new(places: usize) -> Self {
        let places = Budget::new(places, "too many requests are waiting to be prepared; try again shortly");
        Self { places, pool: Pool::new(PREPARING_THREADS), visitors: watch::Sender::default() }
    }
}

/// One request before its admission.
pub(crate) struct Preparation<'a> {
    loaded: &'a Arc<Loaded>,
    size: Size,
    place: Option<Share>,
    /// For what it comes to hold beyond its own text: downloads and token ids.
    claim: Claim,
}

impl<'a> Preparation<'a> {
    pub(crate) fn new(service: &'a Service, size: Size) -> Result<Self, Error> {
        size.check(service.info().context_length)?;
        let mut preparation = Self { loaded: &service.0, size, place: None, claim: service.claim() };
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

    fn hold(&mut self, bytes: usize) -> Result<(), Error> {
        self.claim.hold(bytes).map_err(|busy| Error::overloaded(&busy.to_string()))
    }

    /// Downloads the images that the request links to.
    pub(crate) async fn gallery(&mut self) -> Result<Gallery, Error> {
        let (sources, field) = (std::mem::take(&mut self.size.images), self.size.image_field);
        if sources.is_empty() {
            return Ok(Gallery::default());
        }
        self.loaded.images(field)?.fetch(sources, field, |bytes| self.hold(bytes)).await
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
            preparation.hold(request.plans.iter().map(|plan| size_of_val(&*plan.prompt)).sum())?;
            if request.has_grammars() {
                preparation.take_place()?;
                request.compile_grammars(&self.0).await?;
            }
            if let Some(images) = &self.0.images {
                images.decode(&mut request, &self.0.engine).await?;
            }
            let (Validated { sequences, plans, .. }, arrived) = (request, log.arrived());
            let submission = preparation.run(move |loaded| {
                let timeline = Timeline::new(Arc::clone(&loaded.metrics), arrived);
                Ok((timeline, loaded.engine.submit(sequences).map_err(|error| loaded.refusal(error))?))
            });
            Ok((submission.await?, plans))
        };
        let (((timeline, events), plans), deadline) = self.attend(timeout, admission).await?;
        deadline.watch(events);
        Ok(Generation::new(self.clone(), log.clone(), plans, &timeline, deadline))
    }

    /// Does `work` unless the service is unhealthy, and gives it up at the deadline.
    pub(crate) async fn attend<T>(
        &self,
        timeout: Option<Duration>,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<(T, Deadline), Error> {
        // In this order, a shutdown either refuses the request or waits for it.
        let _visit = self.0.lobby.visitors.subscribe();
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
        Ok((result?, deadline))
    }
}

impl Loaded {
    fn refusal(&self, error: SubmitError) -> Error {
        Error::from(error).retried_after(self.metrics.pace.retry_hint(self.engine.counters().running))
    }
}
