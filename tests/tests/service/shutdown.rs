//! Draining, and ending what is left.

use futures_util::{FutureExt, StreamExt};
use russet_service::ErrorKind;

use super::load::{endless, with_preparation_held};
use super::*;

#[tokio::test]
async fn a_drain_refuses_new_requests_and_finishes_the_running_and_the_queued() {
    let service = start(Options { max_num_seqs: some(1).unwrap(), ..options(TINY) });
    let admitted = service.generate(Request::new(lamps(2), Params { n: Some(2), ..seeded(1, 300) })).await.unwrap();
    assert!(service.unhealthy().now_or_never().is_none());
    service.drain();
    service.unhealthy().await;
    let errors = [
        service.health().unwrap_err(),
        refusal(&service, endless()).await,
        service.tokenize(lamps(1), None).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("shutting down"), "{error}");
    }
    assert!(service.drained().now_or_never().is_none());
    let (completion, ()) = tokio::join!(admitted.complete(), service.drained());
    assert_eq!(completion.unwrap().usage.completion_tokens, 600);
}

#[test]
fn a_drain_waits_for_a_request_that_is_being_prepared() {
    with_preparation_held(async |hold| {
        let service = tiny();
        let mut preparing = Box::pin(service.generate(Request::new(lamps(5000), greedy(2))));
        assert!((&mut preparing).now_or_never().is_none());
        service.drain();
        assert!(service.drained().now_or_never().is_none());
        drop(hold);
        let (completion, ()) = tokio::join!(async { preparing.await?.complete().await }, service.drained());
        assert_eq!(completion.unwrap().usage.completion_tokens, 2);
    });
}

#[test]
fn an_abort_ends_every_request_with_an_error_and_stops_its_work() {
    with_preparation_held(async |_hold| {
        let service = tiny();
        let mut running = service.generate(endless()).await.unwrap();
        running.next().await.unwrap().unwrap();
        let mut preparing = Box::pin(service.generate(Request::new(lamps(5000), seeded(1, 3000))));
        assert!((&mut preparing).now_or_never().is_none());
        service.abort();
        let (prepared, completion, ()) = tokio::join!(preparing, running.complete(), service.drained());
        for error in [prepared.err().unwrap(), completion.unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains("shut down before"),
                "{error}"
            );
        }
        // A later call does not bring the service back.
        service.drain();
        assert!(service.health().is_err());
    });
}
