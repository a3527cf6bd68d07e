//! The server behind the `russet` executable: HTTP and gRPC on one port.

#![forbid(unsafe_code)]

mod connections;
mod delivery;
mod request_log;

use std::time::Duration;

use russet_config::Settings;
use russet_service::{Error, Service};
use tokio::net::TcpListener;
use tokio::time::timeout;

use connections::Connections;

/// Answers the clients of `listener` until `stop` resolves, and then lets running requests finish and be read.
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
    let result = tokio::select! {
        never = connections.accept(listener) => match never {},
        error = service.stopped() => Err(error),
        () = drained => Ok(()),
    };
    connections.close().await;
    result
}

/// Refuses new requests, and gives the others `limit` until their replies are sent.
async fn drain(service: &Service, limit: Duration) {
    service.drain();
    tracing::info!("shutting down; running requests have {limit:?} to finish");
    if timeout(limit, service.drained()).await.is_err() {
        tracing::warn!("ending the requests that outlasted --shutdown-timeout");
        service.abort();
    }
}
