//! However a download ends, what can be loaded afterwards is one whole revision.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::*;
use crate::Checkpoint;

impl Setup {
    /// The offset at which each request to storage started.
    fn starts(&self) -> Vec<usize> {
        let state = self.mock.state();
        let from_storage = state.requests.iter().filter(|request| request.path.starts_with("/storage"));
        from_storage.map(|request| request.range_start.unwrap_or(0)).collect()
    }

    /// Neither by its id nor as a folder.
    #[track_caller]
    fn assert_nothing_loads(&self) {
        assert!(self.fetch_with(OFFLINE).unwrap_err().contains("offline mode is on"));
        assert!(!self.cached(&format!("snapshots/{COMMIT}/model.safetensors")).exists());
    }
}

fn requests_in_a_download() -> usize {
    let setup = Setup::new();
    setup.fetch().unwrap();
    setup.mock.state().requests.len()
}

#[test]
fn a_connection_may_break_as_often_as_it_gets_further() {
    let setup = Setup::new();
    setup.mock.state().break_after = Some(15);
    setup.assert_fetches_the_model();
    assert_eq!(setup.starts(), [0, 15, 30, 45, 60, 75, 90]);
}

#[test]
fn a_server_that_cannot_resume_starts_over() {
    let setup = Setup::new();
    setup.mock.state().ignore_ranges = true;
    setup.mock.state().break_after = Some(15);
    assert!(setup.fetch().unwrap_err().contains("run again to resume"));
    setup.assert_nothing_loads();
    setup.mock.state().break_after = None;
    setup.assert_fetches_the_model();
}

#[test]
fn the_network_may_fail_at_any_request() {
    for count in 0..requests_in_a_download() {
        let setup = Setup::new();
        setup.mock.state().fails_from = Some(count);
        setup.fetch().unwrap_err();
        setup.assert_nothing_loads();
        setup.mock.state().fails_from = None;
        setup.assert_fetches_the_model();
    }
}

#[test]
fn a_damaged_file_is_discarded() {
    for name in NEEDED {
        let setup = Setup::new();
        setup.mock.state().corrupt = Some(name);
        assert!(setup.fetch().unwrap_err().contains(&format!("{name} arrived damaged")));
        setup.assert_nothing_loads();
        setup.mock.state().corrupt = None;
        setup.assert_fetches_the_model();
    }
}

#[test]
fn revisions_are_never_mixed() {
    for count in 1..requests_in_a_download() {
        let during = Setup::new();
        during.publish_after(count);
        during.assert_fetches_the_model();

        let between = Setup::new();
        between.mock.state().fails_from = Some(count);
        between.fetch().unwrap_err();
        between.mock.state().fails_from = None;
        let newer = between.publish_after(0);
        assert_holds(&between.fetch().unwrap(), &newer);
    }
}

#[test]
fn concurrent_downloaders_fetch_each_file_once() {
    let setup = Setup::new();
    let start = std::sync::Barrier::new(6);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                start.wait();
                setup.assert_fetches_the_model();
            });
        }
    });
    assert_eq!(setup.mock.downloads(), NEEDED);
}

#[test]
fn a_second_process_waits_for_the_first_and_goes_on_where_that_is_killed() {
    const IS_FIRST: &str = "RUSSET_TEST_FIRST_PROCESS";
    if std::env::var_os(IS_FIRST).is_some() {
        panic!("the download was to stall: {:?}", Checkpoint::open(ID, &OpenOptions::default()));
    }
    let wait_until = |condition: &dyn Fn() -> bool| {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !condition() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        condition()
    };
    let setup = Setup::new();
    setup.mock.state().break_after = Some(60);
    setup.mock.state().stalls = true;
    let mut first = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env_clear()
        .envs([
            (IS_FIRST, "1"),
            ("HF_HOME", setup.home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &setup.mock.endpoint),
        ])
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let draft = setup.cached(&format!("blobs/{}.incomplete", etag(WEIGHTS)));
    let stalled = wait_until(&|| draft.metadata().is_ok_and(|draft| draft.len() == 60));

    let asked = setup.mock.state().requests.len();
    let has_asked = || setup.mock.state().requests[asked..].iter().any(|request| request.method == "HEAD");
    std::thread::scope(|scope| {
        scope.spawn(|| setup.assert_fetches_the_model());
        let overlapped = wait_until(&has_asked) && setup.starts() == [0];
        first.kill().unwrap();
        first.wait().unwrap();
        assert!(stalled && overlapped);
    });
    assert_eq!(setup.starts(), [0, 60]);
}
