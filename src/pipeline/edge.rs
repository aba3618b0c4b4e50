//! The client's address, and what browsers are told.

use std::net::{IpAddr, SocketAddr};

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use pingora::http::{RequestHeader, ResponseHeader};

use crate::config::Access;
use crate::error::Refusal;

/// The headers of an answer that a page may read, beside those that it always may.
const EXPOSED: HeaderValue = HeaderValue::from_static(
    "x-request-id, retry-after, x-should-retry, \
     x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, \
     x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens, \
     x-shunter-worker, x-shunter-rank, x-shunter-prefill-worker, x-shunter-prefill-rank",
);
/// How many seconds a browser may remember a preflight, and so how long a removed origin can still send requests.
const PREFLIGHT_MAX_AGE: HeaderValue = HeaderValue::from_static("600");

/// The client, as far back as trusted proxies vouch for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientAddress {
    pub ip: IpAddr,
    /// Whether trusted proxies account for all of an `X-Forwarded-For`, so that no unknown proxy lends this address.
    pub is_vouched_for: bool,
}

impl ClientAddress {
    /// Each proxy appends the address that it saw. So the list is read from the right, and is believed up to and
    /// including the first address that is no trusted proxy's.
    pub fn of(peer: IpAddr, headers: &HeaderMap, access: &Access) -> Self {
        let is_trusted = |ip| access.trusted_proxies.iter().any(|network| network.contains(ip));
        let lines = headers.get_all("x-forwarded-for").iter().rev();
        let hops = lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
        let mut client = Self { ip: peer.to_canonical(), is_vouched_for: false };
        for hop in hops.filter(|hop| !hop.is_empty()) {
            match parse_hop(hop) {
                Some(ip) if is_trusted(client.ip) => client = Self { ip: ip.to_canonical(), is_vouched_for: true },
                _ => return Self { is_vouched_for: false, ..client },
            }
        }
        client
    }
}

/// Some proxies add the port, or put an IPv6 address in brackets.
fn parse_hop(hop: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(hop).ok()?;
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse().ok().or_else(|| text.parse().ok().as_ref().map(SocketAddr::ip))
}

/// Whether a request's header tells where the request came from, which any client can make up.
pub fn is_forwarding_header(name: &str) -> bool {
    matches!(name, "forwarded" | "x-real-ip" | "x-client-ip" | "true-client-ip" | "cf-connecting-ip")
        || name.starts_with("x-forwarded-")
}

/// What the answers to one request say to a browser.
#[derive(Default)]
pub enum Cors {
    /// No origin is listed.
    #[default]
    Off,
    /// The request names no origin, or one that is not listed.
    Unlisted,
    Allowed(HeaderValue),
}

impl Cors {
    pub fn of(headers: &HeaderMap, access: &Access) -> Self {
        if access.allow_origins.is_empty() {
            return Self::Off;
        }
        match headers.get(ORIGIN) {
            Some(_) if access.allow_origins.iter().any(|listed| listed.is_any()) => {
                Self::Allowed(HeaderValue::from_static("*"))
            }
            Some(origin) if access.allow_origins.iter().any(|listed| origin == listed.as_str()) => {
                Self::Allowed(origin.clone())
            }
            _ => Self::Unlisted,
        }
    }

    pub fn stamp(&self, head: &mut ResponseHeader) {
        if matches!(self, Self::Off) {
            return;
        }
        // A cache must not give one origin's answer to another.
        if !head.headers.get_all(VARY).iter().any(|value| value.as_bytes().eq_ignore_ascii_case(b"origin")) {
            _ = head.append_header(VARY, HeaderValue::from_static("Origin"));
        }
        if let Self::Allowed(origin) = self {
            _ = head.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            _ = head.insert_header(ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        }
    }

    /// Allows a listed origin whatever it asks for, since the SDKs' headers change with each release. The request
    /// that follows is checked like any other.
    pub fn answer_preflight(&self, asked: &HeaderMap, head: &mut ResponseHeader) -> Result<(), Refusal> {
        if !matches!(self, Self::Allowed(_)) {
            let message = "This page's origin is not in the gateway's `access.allow_origins`.";
            return Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message));
        }
        for (question, answer) in [
            (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
            (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
        ] {
            for value in asked.get_all(question) {
                _ = head.append_header(&answer, value);
            }
        }
        _ = head.insert_header(ACCESS_CONTROL_MAX_AGE, PREFLIGHT_MAX_AGE);
        let varies = "Origin, Access-Control-Request-Method, Access-Control-Request-Headers";
        _ = head.insert_header(VARY, HeaderValue::from_static(varies));
        Ok(())
    }
}

pub fn is_preflight(head: &RequestHeader) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}
