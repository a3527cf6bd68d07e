//! The three requests that are made of the hub.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::ConfigBuilder;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};

use super::Environment;
use super::snapshot::COMPANIONS;
use crate::error::{Error, Result};
use crate::layout::{HEAD_FILES, Listing};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest silence on a connection. A mirror may fetch a whole file before it starts to answer.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
/// On a redirect to storage, the etag of the file that lies there.
const LINKED_ETAG: &str = "x-linked-etag";

/// The start of an HTTP client's configuration: TLS by rustls and ring, trusting the system's roots.
pub fn http_agent_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(RootCerts::PlatformVerifier);
    Agent::config_builder().tls_config(tls.build()).user_agent(concat!("russet/", env!("CARGO_PKG_VERSION")))
}

/// A file on the hub.
pub(super) struct RemoteFile {
    pub name: String,
    url: String,
    /// Names the contents, and is safe as a file name.
    pub etag: String,
    pub size: u64,
}

/// A connection to one repository.
pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    pub id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, id: &'a str) -> Self {
        let config = http_agent_config()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        let (endpoint, token) = (&environment.endpoint, environment.token.as_deref());
        Self { agent: config.build().new_agent(), endpoint, token, id }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::Hub { id: self.id.to_owned(), problem: problem.to_string() }
    }

    /// The commit that `revision` names, and the files at its top level, with those in folders that may be needed.
    pub fn revision(&self, revision: &str) -> Result<(String, Listing)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.id);
        let mut response = self.call(Method::GET, &url, 0, "the list of files")?;
        let body = response.body_mut().read_to_vec().map_err(|error| self.unreachable(&error))?;
        let revision = serde_json::from_slice(&body).ok().filter(|revision: &Revision| is_plain(&revision.sha));
        let Revision { sha, siblings } = revision.ok_or_else(|| self.not_a_hub("a list of files"))?;
        let names = siblings.into_iter().map(|sibling| sibling.rfilename);
        let is_known = |name: &str| HEAD_FILES.contains(&name) || COMPANIONS.contains(&name);
        Ok((sha, names.filter(|name| is_plain(name) || is_known(name)).collect()))
    }

    /// Asks for a file's etag and size.
    pub fn locate(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.id);
        let response = self.call(Method::HEAD, &url, 0, name)?;
        let etag = header(&response, LINKED_ETAG).or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain(etag));
        let own_size = header(&response, "content-length").filter(|_| response.status().is_success());
        match (etag, header(&response, "x-linked-size").or(own_size).map(str::parse)) {
            (Some(etag), Some(Ok(size))) => Ok(RemoteFile { name: name.to_owned(), url, etag: etag.to_owned(), size }),
            _ => Err(self.not_a_hub(&format!("the etag and size of {name}"))),
        }
    }

    /// The contents of `file`, and the offset at which they start: `from`, or zero if the server cannot resume.
    pub fn read(&self, file: &RemoteFile, from: u64) -> Result<(impl Read + use<>, u64)> {
        let response = self.call(Method::GET, &file.url, from, &file.name)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    /// Asks for `url` from the byte `from` on. Redirects are followed here, so that only the endpoint's own scheme, host
    /// and port see the token, and so that a `HEAD` ends at the answer that describes the file.
    fn call(&self, method: Method, url: &str, from: u64, subject: &str) -> Result<Response<Body>> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            if let Some(token) = self.token.filter(|_| origin(&url).eq_ignore_ascii_case(origin(self.endpoint))) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = request.body(()).map_err(ureq::Error::from).and_then(|request| self.agent.run(request));
            let response = response.map_err(|error| self.unreachable(&error))?;
            let describes = method == Method::HEAD && header(&response, LINKED_ETAG).is_some();
            url = match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, _) if describes => return Ok(response),
                (300..400, Some(path)) if path.starts_with('/') => format!("{}{path}", origin(&url)),
                (300..400, Some(elsewhere)) => elsewhere.to_owned(),
                _ => return Err(self.refusal(&response, subject)),
            };
        }
        Err(self.not_a_hub(subject))
    }

    fn refusal(&self, response: &Response<Body>, subject: &str) -> Error {
        let advice = match (header(response, "x-error-code"), response.status().as_u16(), self.token) {
            (Some("GatedRepo"), _, None) => "the model is gated; accept its terms on its page, and set HF_TOKEN",
            (Some("GatedRepo"), ..) => "the model is gated; accept its terms on its page, as the owner of your token",
            (Some("RevisionNotFound"), ..) => "that revision is gone; delete the model's folder from the hub cache",
            // The hub does not tell a stranger whether a model is missing or private.
            (_, 401 | 403 | 404, None) => "there is no such folder or public model; for a private one, set HF_TOKEN",
            (_, 401, _) => "your token may be wrong or out of date; set HF_TOKEN, or run `hf auth login`",
            (_, 403 | 404, _) => "there is no such folder, and no such model that your token may read",
            _ => "try again later",
        };
        self.error(format!("{} answered {} for {subject}: {advice}", self.host(), response.status()))
    }

    fn unreachable(&self, error: &ureq::Error) -> Error {
        self.error(format!("it is not on this machine in full, and the request to {} failed: {error}", self.host()))
    }

    fn not_a_hub(&self, expected: &str) -> Error {
        self.error(format!("{} did not answer with {expected}; check HF_ENDPOINT and any proxy", self.host()))
    }

    /// The endpoint, without the password that a mirror's address may carry.
    fn host(&self) -> &str {
        self.endpoint.rsplit_once('@').map_or(self.endpoint, |(_, host)| host)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// All of `url` that comes before its path.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Whether a name from the server is safe as one component of a path or URL.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
