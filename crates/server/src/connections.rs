//! Accepting connections, and seeing that each one ends.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use russet_access::LocalAddress;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

/// How long a closing connection has to send an error, or to say goodbye.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// A client may read nothing for this many times the idle limit. By default that outlasts the pause of a stream, so that
/// its client can learn why it ended.
const UNREAD_FACTOR: u32 = 12;
/// The wait for a file descriptor to come free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// The open connections. Dropping this drops them.
pub struct Connections {
    routes: Router,
    idle_time: Option<Duration>,
    tasks: JoinSet<io::Result<()>>,
    closing: watch::Sender<()>,
}

impl Connections {
    pub fn new(routes: Router, idle_time: Option<Duration>) -> Self {
        // This turns each handler into a service once, rather than for each request.
        Self { routes: routes.with_state(()), idle_time, tasks: JoinSet::new(), closing: watch::Sender::new(()) }
    }

    pub async fn accept(&mut self, listener: TcpListener) -> Infallible {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = self.tasks.join_next() => continue,
            };
            match accepted {
                Ok((stream, _)) => {
                    self.tasks.spawn(serve(stream, self.routes.clone(), self.idle_time, self.closing.subscribe()));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(open = self.tasks.len(), "new connections must wait (see `ulimit -Hn`): {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Ends every connection, within [`LAST_WORDS`].
    pub async fn close(mut self) {
        self.closing.send_replace(());
        while self.tasks.join_next().await.is_some() {}
    }
}

async fn serve(
    stream: TcpStream,
    routes: Router,
    idle_time: Option<Duration>,
    mut closing: watch::Receiver<()>,
) -> io::Result<()> {
    // Each token is a small write that must not wait for the last one's acknowledgement.
    stream.set_nodelay(true)?;
    let (address, routes) = (LocalAddress(stream.local_addr()?.ip()), TowerToHyperService::new(routes));
    let requested = Notify::new();
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        requested.notify_one();
        request.extensions_mut().insert(address);
        routes.call(request)
    });

    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(idle_time);
    // HTTP/2 clients keep a connection between calls, so one that has been used stays while it answers pings.
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(idle_time);
    let unused = async {
        match idle_time {
            Some(limit) if timeout(limit, requested.notified()).await.is_err() => {}
            _ => pending().await,
        }
    };

    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(idle_time.map(|time| time * UNREAD_FACTOR));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service));
    tokio::select! {
        _ = &mut connection => return Ok(()),
        () = unused => {}
        _ = closing.changed() => {}
    }
    connection.as_mut().graceful_shutdown();
    timeout(LAST_WORDS, connection).await.ok();
    Ok(())
}
