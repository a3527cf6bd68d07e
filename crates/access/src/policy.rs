//! The rules.

use axum::extract::Request;
use axum::http::HeaderName;
use axum::http::header::{ACCEPT_LANGUAGE, HOST, ORIGIN, USER_AGENT};
use russet_config::Settings;

use crate::LocalAddress;
use crate::key::Key;
use crate::refusal::Refusal;
use crate::sites::{self, Allowed};

const GRPC_HEALTH: &str = "/grpc.health.v1.Health/";

pub struct Policy {
    key: Option<Key>,
    allowed: Allowed,
}

impl Policy {
    pub fn new(settings: &Settings) -> Self {
        Self { key: settings.api_key.as_ref().map(Key::new), allowed: Allowed::new(&settings.allowed_origins) }
    }

    /// Whether the server has a key, and `request` carries it.
    pub fn has_key(&self, request: &Request) -> bool {
        self.key.as_ref().is_some_and(|key| key.is_in(request.headers()))
    }

    /// Whether `request` needs no key.
    pub fn is_open(&self, request: &Request) -> bool {
        let path = request.uri().path();
        self.key.is_none() || russet_http::is_open(path) || path.starts_with(GRPC_HEALTH)
    }

    /// Refuses what a stranger's web page may have sent.
    pub fn check_site(&self, request: &Request, has_key: bool) -> Result<(), Refusal> {
        let authority = request.uri().authority().map(|authority| authority.as_str());
        let authority = authority.or_else(|| header(request, &HOST));
        // After DNS rebinding, a page and this server are one origin to the browser; only the name gives it away.
        // Such a page does not know the key.
        let strange_host = authority.filter(|authority| !has_key && !self.allowed.has_host(authority));
        let is_own = |origin| strange_host.is_none() && authority.is_some_and(|host| sites::is_same(origin, host));
        match (header(request, &ORIGIN), strange_host) {
            (Some(origin), _) if self.allowed.has_origin(origin) || is_own(origin) => Ok(()),
            (Some(origin), _) => Err(Refusal::Origin(origin.into())),
            (None, Some(host)) if is_on_loopback(request) || is_from_browser(request) => {
                Err(Refusal::Host(host.into()))
            }
            (None, _) => Ok(()),
        }
    }
}

/// A value that is not ASCII is present all the same, and matches nothing.
fn header<'a>(request: &'a Request, name: &HeaderName) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("not.ascii"))
}

/// On other addresses, programs call the server by whatever name their network gives it.
fn is_on_loopback(request: &Request) -> bool {
    request.extensions().get().is_none_or(|LocalAddress(address)| address.to_canonical().is_loopback())
}

/// A page's GET from its own origin carries no `Origin`. Some programs send one of these headers, but only browsers both.
fn is_from_browser(request: &Request) -> bool {
    header(request, &USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/"))
        && request.headers().contains_key(ACCEPT_LANGUAGE)
}

#[cfg(test)]
mod tests {
    use russet_config::Options;

    use super::*;

    const LOOPBACK: &str = "127.0.0.1";
    const NETWORK: &str = "192.0.2.1";

    fn passes(origins: &[&str], local_address: &str, headers: &[(&str, &str)]) -> bool {
        let allowed_origins = origins.iter().map(ToString::to_string).collect();
        let options = Options { allowed_origins, api_key: Some("key".into()), ..Options::default() };
        let policy = Policy::new(&Settings::new(options).unwrap());
        let request = Request::builder().extension(LocalAddress(local_address.parse().unwrap()));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value.as_bytes()));
        let request = request.body(().into()).unwrap();
        policy.check_site(&request, policy.has_key(&request)).is_ok()
    }

    #[test]
    fn loopback_answers_only_to_names_that_no_stranger_can_own() {
        let private =
            "127.0.0.1:1 0.0.0.0 [::1] [::1]:1 LocalHost.:1 a.localhost russet mac.local host.docker.internal";
        let public = "a.test a.test.:1 localhost.a.test 127.0.0.1.a.test a.notlocal localhost:1@a.test é.test";
        for address in [LOOPBACK, "::1", "::ffff:127.0.0.1"] {
            for (hosts, expected) in [(private, true), (public, false)] {
                for host in hosts.split(' ') {
                    assert_eq!(passes(&[], address, &[("host", host)]), expected, "{host} at {address}");
                }
            }
        }
        assert!(passes(&[], LOOPBACK, &[]));
        assert!(passes(&["https://A.test"], LOOPBACK, &[("host", "a.test:8000")]));
        assert!(!passes(&["https://a.test"], LOOPBACK, &[("host", "b.a.test")]));
        assert!(passes(&[], LOOPBACK, &[("host", "a.test"), ("x-api-key", "key")]));
        assert!(!passes(&[], LOOPBACK, &[("host", "a.test"), ("x-api-key", "other")]));
    }

    #[test]
    fn on_a_network_programs_use_any_name_and_pages_do_not() {
        let (host, language) = (("host", "a.test:8000"), ("accept-language", "en"));
        let browser = ("user-agent", "Mozilla/5.0 (X11; Linux x86_64)");
        assert!(passes(&[], NETWORK, &[host]));
        assert!(passes(&[], NETWORK, &[host, ("user-agent", "node"), language]));
        assert!(!passes(&[], NETWORK, &[host, browser, language]));
        assert!(!passes(&[], NETWORK, &[host, ("origin", "http://a.test:8000")]));
        assert!(passes(&["http://a.test:8000"], NETWORK, &[host, browser, language]));
        assert!(passes(&[], NETWORK, &[("host", NETWORK), ("origin", "http://192.0.2.1"), browser, language]));
    }

    #[test]
    fn an_origin_is_the_servers_own_or_listed() {
        let from = |origins, origin| passes(origins, LOOPBACK, &[("host", "localhost:8000"), ("origin", origin)]);
        assert!(from(&[], "http://localhost:8000") && from(&[], "https://localhost:8000"));
        let listed = ["https://A.test:443/", "app://notes"];
        assert!(from(&listed, "https://a.test") && from(&listed, "app://notes"));
        let others = "null é http://localhost http://localhost:3000 http://127.0.0.1:8000 http://a.test \
                      https://a.test:8443 https://b.a.test https://a.test.b.test";
        for origin in others.split(' ').chain([""]) {
            assert!(!from(&listed, origin) && from(&["*"], origin), "{origin}");
        }
    }
}
