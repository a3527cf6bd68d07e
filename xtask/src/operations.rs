//! The tests in `tests/operations`: metrics, logs, and replicas behind real routers.

use anyhow::Result;

use crate::profile::Profile;
use crate::python::Suite;
use crate::server::TEST_MODEL;
use crate::shell::run;

const SUITE: Suite = Suite("operations", &["smg==1.13.0", "vllm-router==0.1.17", "prometheus-client==0.27.0"]);

pub fn check() -> Result<()> {
    run(SUITE.tests()?.env("MODEL", TEST_MODEL).env("SERVER_BINARY", Profile::Dev.russet()?))
}
