//! Origins and hosts, compared as browsers spell them.

use std::net::{Ipv4Addr, Ipv6Addr};

/// Endings that the public DNS never delegates (RFCs 6761, 6762 and 8375, and ICANN's `.internal`).
const PRIVATE_ENDINGS: [&str; 4] = [".localhost", ".local", ".home.arpa", ".internal"];

/// The setting `allowed_origins`.
pub struct Allowed(Vec<String>);

impl Allowed {
    pub fn new(entries: &[String]) -> Self {
        Self(entries.iter().map(|entry| canonical(entry)).collect())
    }

    pub fn has_origin(&self, origin: &str) -> bool {
        let origin = canonical(origin);
        self.0.iter().any(|entry| entry == "*" || *entry == origin)
    }

    /// Whether no stranger's page can be served under the name in `authority`: an address, a name that nobody can
    /// register, or that of an allowed origin. A stranger can point any other name at this server.
    pub fn has_host(&self, authority: &str) -> bool {
        let host = host(authority);
        let is_listed = |entry: &String| entry.split_once("://").is_some_and(|(_, rest)| self::host(rest) == host);
        is_private(&host) || self.0.iter().any(|entry| entry == "*" || is_listed(entry))
    }
}

/// Whether a page of `origin` came from the server that `authority` names. A proxy may have added TLS.
pub fn is_same(origin: &str, authority: &str) -> bool {
    let origin = canonical(origin);
    ["http", "https"].iter().any(|scheme| origin == canonical(&format!("{scheme}://{authority}")))
}

/// In lower case, with no final slash or default port.
fn canonical(origin: &str) -> String {
    let origin = origin.trim_end_matches('/').to_ascii_lowercase();
    let bare = match origin.split_once("://") {
        Some(("http", _)) => origin.strip_suffix(":80"),
        Some(("https", _)) => origin.strip_suffix(":443"),
        _ => None,
    };
    bare.unwrap_or(&origin).into()
}

/// In lower case, with no port or final dot.
fn host(authority: &str) -> String {
    let with_port = authority.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    with_port.map_or(authority, |(host, _)| host).trim_end_matches('.').to_ascii_lowercase()
}

fn is_private(host: &str) -> bool {
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            !host.contains('.')
                || host.parse::<Ipv4Addr>().is_ok()
                || PRIVATE_ENDINGS.iter().any(|ending| host.ends_with(ending))
        }
    }
}
