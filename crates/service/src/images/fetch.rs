//! Downloading images, only from the hosts that the settings allow.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::Agent;
use ureq::http::Uri;
use ureq::http::header::LOCATION;

use crate::limits;

/// What people leave unescaped in a URL and a request line cannot hold, besides all that is not ASCII.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Errors complete a sentence that starts with the field at fault.
pub(super) struct Fetcher {
    agent: Agent,
    /// Each is a host, or a host and a port.
    allowed: Vec<String>,
}

/// What the downloads of one request may spend between them.
pub(super) struct Allowance {
    pub(super) expiry: Instant,
    pub(super) fetched_bytes: AtomicUsize,
}

impl Fetcher {
    pub(super) fn new(allowed: Vec<String>) -> Self {
        // Redirects are followed here, so that each is checked. A proxy would make the connections itself.
        let config = russet_checkpoint::http_agent_config().max_redirects(0).http_status_as_error(false).proxy(None);
        Self { agent: config.build().new_agent(), allowed }
    }

    /// `url` as it may be requested, if its host is allowed.
    pub(super) fn permit(&self, url: &str) -> Result<Uri, String> {
        let uri: Option<Uri> = utf8_percent_encode(url.trim(), UNSAFE).to_string().parse().ok();
        let place = uri.as_ref().and_then(|uri| match uri.scheme_str()? {
            "http" => Some((uri.host()?, uri.port_u16().unwrap_or(80))),
            "https" => Some((uri.host()?, uri.port_u16().unwrap_or(443))),
            _ => None,
        });
        let (host, port) = place.ok_or("leads to an image address that is not a valid http(s) URL")?;
        let spellings = [host.to_owned(), format!("{host}:{port}")];
        let is_allowed = self.allowed.iter().any(|entry| spellings.iter().any(|own| own.eq_ignore_ascii_case(entry)));
        let refusal = format!(
            "leads to an image on {host:.100}:{port}, which is not in the server's --allowed-media-domains; \
             send the image as a data URL"
        );
        uri.filter(|_| is_allowed).ok_or(refusal)
    }

    /// Blocks until the file is whole, or the allowance is spent.
    pub(super) fn fetch(&self, mut uri: Uri, allowance: &Allowance) -> Result<Vec<u8>, String> {
        for _ in 0..=limits::REDIRECTS {
            let time = allowance.expiry.saturating_duration_since(Instant::now());
            let request = self.agent.get(&uri).header("Accept", "image/png, image/jpeg, image/webp, image/gif");
            let mut response = request.config().timeout_global(Some(time)).build().call().map_err(explain)?;
            let location = response.headers().get(LOCATION).map(|value| String::from_utf8_lossy(value.as_bytes()));
            match (response.status(), location) {
                (status, Some(location)) if status.is_redirection() => uri = self.permit(&resolve(&uri, &location))?,
                (status, _) if status.is_success() => {
                    // ureq fails once its limit is reached, so a file of the largest size needs a byte to spare.
                    let body = response.body_mut().with_config().limit(limits::IMAGE_BYTES as u64 + 1);
                    return allowance.spend(body.read_to_vec().map_err(explain)?);
                }
                (status, _) => return Err(format!("holds an image URL whose server answered {status}")),
            }
        }
        Err(format!("holds an image URL that redirects more than {} times", limits::REDIRECTS))
    }
}

impl Allowance {
    fn spend(&self, file: Vec<u8>) -> Result<Vec<u8>, String> {
        let limit = limits::request_bytes(true);
        match self.fetched_bytes.fetch_add(file.len(), Ordering::Relaxed) + file.len() <= limit {
            true => Ok(file),
            false => Err(format!("holds image URLs whose files are over {limit} bytes in all; send fewer")),
        }
    }
}

fn explain(error: ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => {
            format!("holds image URLs that did not arrive within {:?}; send data URLs", limits::FETCH_TIME)
        }
        ureq::Error::BodyExceedsLimit(_) => {
            format!("holds the URL of a file over {} bytes; send a smaller image", limits::IMAGE_BYTES)
        }
        error => format!("holds an image URL that could not be fetched: {error}"),
    }
}

/// The URL that a redirect from `base` to `location` means, by RFC 3986.
fn resolve(base: &Uri, location: &str) -> String {
    let (scheme, authority) = (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |it| it.as_str()));
    let location = location.split('#').next().unwrap_or_default();
    let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    let path = match path.as_bytes() {
        _ if path.split('/').next().is_some_and(|first| first.contains(':')) => return location.to_owned(),
        [b'/', b'/', ..] => return format!("{scheme}:{location}"),
        [] if query.is_empty() => return base.to_string(),
        [] => base.path().to_owned(),
        [b'/', ..] => without_dots(path),
        _ => without_dots(&format!("{folder}/{path}")),
    };
    format!("{scheme}://{authority}{path}{query}")
}

/// An absolute path with its `.` and `..` followed, which not every server does itself.
fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_listed_host_or_port_is_permitted() {
        let fetcher = Fetcher::new(vec!["Images.test".into(), "other.test:443".into()]);
        for url in ["http://images.test:81/a b/é.png", " HTTPS://IMAGES.TEST", "https://other.test/a.png"] {
            assert!(fetcher.permit(url).is_ok(), "{url}");
        }
        let hosts = ["other.test", "a.images.test", "images.test.a.test", "images.test@a.test", "a.test/images.test"];
        for host in hosts {
            assert!(fetcher.permit(&format!("http://{host}")).unwrap_err().contains("--allowed-media-domains"));
        }
        assert!(fetcher.permit("ftp://images.test/a.png").is_err());
    }

    #[test]
    fn redirects_may_be_relative() {
        let base = Uri::from_static("https://a.test:1/b/c?d=/e");
        let expected =
            ["http://x/", "https://x/y", "https://a.test:1/x", "https://a.test:1/b/c?x", "https://a.test:1/b/x?:"];
        assert_eq!(["http://x/", "//x/y", "/x", "?x", "x?:"].map(|location| resolve(&base, location)), expected);
    }

    /// The expected values are those of Python's `urljoin`, less the fragment.
    #[test]
    fn redirects_may_climb_folders() {
        let base = Uri::from_static("http://a.test/b/c/d?q");
        let locations = ["../x?y/../z", "./x/.", "../../../x", "/./x/../y", "..", "x#y", "#y"];
        let paths = ["/b/x?y/../z", "/b/c/x/", "/x", "/y", "/b/", "/b/c/x", "/b/c/d?q"];
        assert_eq!(
            locations.map(|location| resolve(&base, location)),
            paths.map(|path| format!("http://a.test{path}"))
        );
    }

    #[test]
    fn a_server_that_never_answers_is_given_up_on() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = silent.local_addr().unwrap().to_string();
        let fetcher = Fetcher::new(vec![address.clone()]);
        for time in [Duration::ZERO, Duration::from_millis(50)] {
            let allowance = Allowance { expiry: Instant::now() + time, fetched_bytes: 0.into() };
            let error = fetcher.fetch(fetcher.permit(&format!("http://{address}/")).unwrap(), &allowance).unwrap_err();
            assert!(error.contains("did not arrive"), "{error}");
        }
    }
}
