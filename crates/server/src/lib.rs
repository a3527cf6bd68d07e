//! The server behind the `russet` executable: HTTP and gRPC on one port.

#![forbid(unsafe_code)]

mod connections;
mod request_log;

use std::time::Duration;

use russet_config::Settings;
use russet_service::{Error, Service};
use tokio::net::TcpListener;
use tokio::time::{Instant, timeout};

use connections::Connections;

/// Answers the clients of `listener` until `stop` resolves, and then lets running requests finish.
///
/// Fails if the engine stops.
pub async fn serve(
    listener: TcpListener,
    service: Service,
    settings: &Settings,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let routes = russet_http::router(service.clone()).merge(russet_grpc::router(service.clone()));
    let routes = russet_access::guard(routes, settings).layer(axum::middleware::from_fn(request_log::record));
    let mut connections = Connections::new(routes, settings.idle_time());
    let drained = async {
        stop.await;
        drain(&service, settings.drain_time()).await
    };
    // The port stays open during the drain, so that health checks and new requests are told of it.
    let time_left = tokio::select! {
        never = connections.accept(listener) => match never {},
        error = service.stopped() => Err(error),
        time_left = drained => Ok(time_left),
    };
    connections.close(time_left.clone().unwrap_or_default()).await;
    time_left.map(drop)
}

/// Refuses new requests and waits for the running ones. Returns what is left of `limit`.
async fn drain(service: &Service, limit: Duration) -> Duration {
    let start = Instant::now();
    service.drain();
    tracing::info!("shutting down; running requests have {limit:?} to finish");
    if timeout(limit, service.drained()).await.is_err() {
        tracing::warn!("ending the requests that outlasted --shutdown-timeout");
        service.abort();
    }
    limit.saturating_sub(start.elapsed())
}
