//! A `russet serve` process on a loopback port, and clients for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use russet_grpc::tonic::transport::Channel;
use serde_json::Value;
use tonic_health::pb::health_client::HealthClient;
use ureq::http::{Request, Response};

use crate::{TINY, russet};

/// A hang fails its test after this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Killed when dropped.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
    log: String,
    /// `127.0.0.1:PORT`, once it listens.
    pub address: String,
}

/// The command that serves the tiny model with `flags`.
pub fn serve(flags: &[&str]) -> Command {
    let usual = ["serve", TINY, "--port=0", "--backend=cpu", "--threads=1", "--cache-memory-mb=128"];
    russet(&[&usual, flags].concat())
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_backlog(command, 1 << 16)
    }

    /// Its output is read no further while that many lines have not been looked at.
    pub fn spawn_with_backlog(command: &mut Command, lines: usize) -> Self {
        let ((reader, writer), (sender, lines)) = (std::io::pipe().unwrap(), sync_channel(lines));
        let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        // The command would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let output = BufReader::new(reader).lines();
        std::thread::spawn(move || output.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines, log: String::new(), address: String::new() }
    }

    pub fn start(command: &mut Command) -> Self {
        Self::spawn(command).listening()
    }

    /// Waits until it listens.
    pub fn listening(mut self) -> Self {
        let line = self.wait_for_log("listening on http://127.0.0.1:");
        self.address = line.split_once("http://").unwrap().1.split([' ', '"']).next().unwrap().into();
        self
    }

    /// The next line of the log that holds `text`.
    pub fn wait_for_log(&mut self, text: &str) -> String {
        loop {
            let line = self.lines.recv_timeout(PATIENCE).unwrap_or_else(|_| panic!("no {text:?} in {}", self.log));
            self.log.extend([&line, "\n"]);
            if line.contains(text) {
                return line;
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(Command::new("/bin/sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits for the process to end with `code`, and returns its whole log.
    #[track_caller]
    pub fn assert_exits(mut self, code: i32) -> String {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        self.log.extend(self.lines.iter().map(|line| line + "\n"));
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.log);
        std::mem::take(&mut self.log)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns when the reply's headers are in. `route` is a method and a path.
    pub fn send(&self, route: &str, headers: &[(&str, &str)], body: &str) -> Response<ureq::Body> {
        let (method, path) = route.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(self.url() + path);
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        match body {
            "" => agent.run(request.body(()).unwrap()).unwrap(),
            _ => agent.run(request.body(body).unwrap()).unwrap(),
        }
    }

    /// A connection on which `text` has been sent.
    pub fn connect(&self, text: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.write_all(text.as_bytes()).unwrap();
        connection
    }

    /// A connection on which `body` has been posted to `path`.
    pub fn post(&self, path: &str, body: &str) -> TcpStream {
        self.connect(&format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (_, metrics) = text(self.send("GET /metrics", &[], ""));
        metrics.lines().find(|line| line.starts_with(name)).unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub async fn health(&self) -> HealthClient<Channel> {
        HealthClient::new(Channel::from_shared(self.url()).unwrap().connect().await.unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// A reply's status and body.
pub fn text(reply: Response<ureq::Body>) -> (u16, String) {
    (reply.status().as_u16(), std::io::read_to_string(reply.into_body().into_reader()).unwrap())
}

pub fn json(reply: Response<ureq::Body>) -> (u16, Value) {
    let (status, text) = text(reply);
    (status, serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {status} {text}")))
}

#[track_caller]
pub fn wait_until(mut reached: impl FnMut() -> bool) {
    let start = Instant::now();
    while !reached() {
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        std::thread::sleep(Duration::from_millis(10));
    }
}
