//! A hub on loopback. Like the real one, it redirects small files within itself and weights to storage, on
//! another port.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use super::download::hex;

pub const ID: &str = "owner/name";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEXT_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    pub range_start: Option<usize>,
}

/// What the hub holds, how it misbehaves, and what it has been asked.
#[derive(Default)]
pub struct State {
    /// Those of [`COMMIT`].
    pub files: Files,
    /// Those of [`NEXT_COMMIT`], which `main` names once there have been this many requests.
    pub next: Option<(usize, Files)>,
    /// From this many requests on, every answer is cut off in the middle.
    pub fails_from: Option<usize>,
    /// Storage hangs up after this many bytes of a body.
    pub break_after: Option<usize>,
    /// Storage goes silent there instead.
    pub stalls: bool,
    pub ignore_ranges: bool,
    /// The file whose first byte is sent wrong.
    pub corrupt: Option<&'static str>,
    /// Files are only for those with a token.
    pub gated: bool,
    pub requests: Vec<Request>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: &[(&str, &[u8])]) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|socket| format!("http://{}", socket.local_addr().unwrap()));
        let files = files.iter().map(|&(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        for listener in listeners {
            let (state, storage, mut stalled) = (state.clone(), storage.clone(), Vec::new());
            std::thread::spawn(move || {
                for mut stream in listener.incoming().map(Result::unwrap) {
                    let request = read_request(&stream);
                    let mut state = state.lock().unwrap();
                    let mut reply = state.reply(&request, &storage);
                    if state.fails_from.is_some_and(|count| state.requests.len() >= count) {
                        reply.truncate(reply.len() / 2);
                    }
                    state.requests.push(request);
                    stream.write_all(&reply).unwrap();
                    stalled.extend(state.stalls.then_some(stream));
                }
            });
        }
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The name of each file whose contents were sent, in order.
    pub fn downloads(&self) -> Vec<String> {
        let name = |request: &Request| {
            let path = request.path.strip_prefix("/storage/").or(request.path.strip_prefix("/small/"))?;
            (request.method == "GET").then(|| path[COMMIT.len() + 1..].to_owned())
        };
        self.state().requests.iter().filter_map(name).collect()
    }
}

pub fn etag(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes))
}

fn git_id(bytes: &[u8]) -> String {
    hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |start| lines.iter().find_map(|line| line.strip_prefix(start));
    let mut words = lines[0].split(' ').map(str::to_owned);
    Request {
        method: words.next().unwrap(),
        path: words.next().unwrap(),
        authorization: header("authorization: ").map(str::to_owned),
        range_start: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
    }
}

impl State {
    fn revision(&self, name: &str) -> Option<(&str, &Files)> {
        match (name, &self.next) {
            (NEXT_COMMIT, Some((_, files))) => Some((NEXT_COMMIT, files)),
            ("main", Some((from, files))) if self.requests.len() >= *from => Some((NEXT_COMMIT, files)),
            ("main" | COMMIT, _) => Some((COMMIT, &self.files)),
            _ => None,
        }
    }

    fn reply(&self, request: &Request, storage: &str) -> Vec<u8> {
        let reply = |status: u16, headers: &str, body: &[u8]| {
            let length = body.len();
            let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
            [head.as_bytes(), if request.method == "GET" { body } else { &[] }].concat()
        };
        let listed = request.path.strip_prefix(&format!("/api/models/{ID}/revision/"));
        if let Some((commit, files)) = listed.and_then(|name| self.revision(name)) {
            let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
            return reply(200, "", json!({"sha": commit, "siblings": siblings}).to_string().as_bytes());
        }
        let path = request.path.replace(&format!("/{ID}/resolve/"), "/resolve/");
        let [_, place, revision, name] = path.splitn(4, '/').collect::<Vec<_>>()[..] else { panic!("{path}") };
        let Some(bytes) = self.revision(revision).and_then(|(_, files)| files.get(name)) else {
            return reply(401, "", b"");
        };
        let start = request.range_start.filter(|_| !self.ignore_ranges);
        let mut body = bytes[start.unwrap_or(0)..].to_vec();
        body[0] ^= u8::from(self.corrupt == Some(name));
        let status = if start.is_some() { 206 } else { 200 };
        match place {
            "small" => reply(status, &format!("etag: W/\"{}\"\r\n", git_id(bytes)), &body),
            "gateway" => reply(302, &format!("location: /storage/{revision}/{name}\r\n"), b""),
            "storage" => {
                let mut whole = reply(status, "", &body);
                whole.truncate(whole.len() - body.len().saturating_sub(self.break_after.unwrap_or(usize::MAX)));
                whole
            }
            _ if self.gated && request.authorization.is_none() => reply(401, "x-error-code: GatedRepo\r\n", b""),
            _ if name.ends_with(".safetensors") => {
                let linked = format!("x-linked-etag: \"{}\"\r\nx-linked-size: {}\r\n", etag(bytes), bytes.len());
                reply(302, &format!("location: {storage}/gateway/{revision}/{name}\r\n{linked}"), b"")
            }
            _ => reply(307, &format!("location: /small/{revision}/{name}\r\n"), b""),
        }
    }
}
