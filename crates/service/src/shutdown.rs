//! Health, and leaving service in good order.

use crate::{Error, Service};

/// How far a shutdown has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Serving,
    Draining,
    Aborted,
}

impl Service {
    /// Fails once the service is [draining](Self::drain) or its engine has stopped. A failed step does not stop it.
    pub fn health(&self) -> Result<(), Error> {
        match *self.0.phase.borrow() {
            _ if !self.0.engine.is_healthy() => Err(Error::stopped()),
            Phase::Serving => Ok(()),
            Phase::Draining | Phase::Aborted => {
                Err(Error::unavailable("the server is shutting down; try another, or later"))
            }
        }
    }

    /// Waits until [`health`](Self::health) fails.
    pub async fn unhealthy(&self) {
        let mut phase = self.0.phase.subscribe();
        tokio::select! {
            _ = phase.wait_for(|&phase| phase != Phase::Serving) => {}
            () = self.0.engine.stopped() => {}
        }
    }

    /// Waits until the engine stops, which a healthy one never does.
    pub async fn stopped(&self) -> Error {
        self.0.engine.stopped().await;
        Error::stopped()
    }

    /// Refuses all later requests as [unavailable](crate::ErrorKind::Unavailable). Those under way go on.
    pub fn drain(&self) {
        self.0.phase.send_modify(|phase| *phase = Phase::Draining.max(*phase));
    }

    /// After [`drain`](Self::drain), waits until no request is being prepared, and every
    /// [`Generation`](crate::Generation) and [`Delivery`](crate::Delivery) has been dropped.
    pub async fn drained(&self) {
        self.0.lobby.visitors.closed().await;
    }

    /// Drains, and ends the requests under way with an [unavailable](crate::ErrorKind::Unavailable) error.
    pub fn abort(&self) {
        self.0.phase.send_replace(Phase::Aborted);
    }
}
