//! A server process on a loopback port, which ends when it is dropped.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::shell::target;

/// The real model that the checks serve.
pub const TEST_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Long enough to download a model.
const START_LIMIT: Duration = Duration::from_secs(600);

pub struct Server {
    process: Child,
    port: u16,
    /// From launch until `/health` answered 200.
    pub start_time: Duration,
}

impl Server {
    /// Adds `--host` and `--port` to `command`, runs it, and waits until it is healthy. It logs to `logs/NAME.log`.
    pub fn start(name: &str, mut command: Command) -> Result<Self> {
        let log = target().join(format!("logs/{name}.log"));
        fs::create_dir_all(target().join("logs"))?;
        let output = File::create(&log)?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);

        let launch = Instant::now();
        let process = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let mut server = Self { process, port, start_time: Duration::ZERO };
        while !server.is_healthy().unwrap_or(false) {
            if server.process.try_wait()?.is_some() || launch.elapsed() > START_LIMIT {
                bail!("{name} did not come up. Its log:\n{}", String::from_utf8_lossy(&fs::read(log)?));
            }
            thread::sleep(Duration::from_millis(10));
        }
        server.start_time = launch.elapsed();
        Ok(server)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn process_id(&self) -> u32 {
        self.process.id()
    }

    fn is_healthy(&self) -> io::Result<bool> {
        let mut connection = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        connection.set_read_timeout(Some(Duration::from_secs(5)))?;
        connection.write_all(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")?;
        let mut status_line = [0; "HTTP/1.1 200".len()];
        connection.read_exact(&mut status_line)?;
        Ok(status_line.ends_with(b" 200"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Fails only if the process has already ended.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
