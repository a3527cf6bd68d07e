//! The tests in `tests/clients`: other people's SDKs and tools against the real binary.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::install::conda;
use crate::profile::Profile;
use crate::python::Suite;
use crate::server::{Server, TEST_MODEL};
use crate::shell::{entries, fixture, once, output, run};

const SUITE: Suite = Suite(
    "clients",
    &["openai==3.77.0", "anthropic==2.25.0", "jsonschema==4.26.0", "lm-eval[api]==0.4.13", "transformers==5.27.1"],
);

pub fn check() -> Result<()> {
    let grpcurl = conda("grpcurl", &["grpcurl=1.9.3"])?.join("bin/grpcurl");
    let binary = Profile::Dev.russet()?;
    let serve = |name, model: &Path, flags: &[&str]| {
        let mut command = Command::new(&binary);
        command.arg("serve").arg(model).args(flags);
        Server::start(name, command)
    };
    let server = serve("clients", Path::new(TEST_MODEL), &[])?;
    let quantized_server = serve("clients-quantized", Path::new(TEST_MODEL), &["--quantize", "4"])?;
    let tool_server = serve("clients-tools", &with_tool_template()?, &[])?;
    run(SUITE
        .tests()?
        .env("SERVER_URL", server.url())
        .env("QUANTIZED_SERVER_URL", quantized_server.url())
        .env("TOOL_SERVER_URL", tool_server.url())
        .env("SERVER_BINARY", binary)
        .env("GRPCURL", grpcurl))
}

/// Links to the downloaded files of [`TEST_MODEL`], beside a template that shows tools, which its own does not.
fn with_tool_template() -> Result<PathBuf> {
    let locate = "import sys, huggingface_hub as hub; print(hub.try_to_load_from_cache(sys.argv[1], 'config.json'))";
    let config = output(SUITE.python()?.args(["-c", locate, TEST_MODEL]))?;
    once("SmolLM2-tools", &config, |folder| {
        for file in entries(&Path::new(&config).with_file_name(""))? {
            symlink(&file, folder.join(file.file_name().unwrap_or_default()))?;
        }
        Ok(symlink(fixture("chat/templates/tools.jinja"), folder.join("chat_template.jinja"))?)
    })
}
