//! Who may use the admin listener.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::error::Refusal;
use crate::pipeline::bearer;

pub fn check(headers: &HeaderMap, token: Option<&str>) -> Result<(), Refusal> {
    let forbidden = |message| Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message));
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(HOST.as_str());
    let is_foreign_origin =
        text(ORIGIN.as_str()).is_some_and(|source| source.split_once("://").map(|parts| parts.1) != host);
    if is_foreign_origin || matches!(text("sec-fetch-site"), Some("cross-site" | "same-site")) {
        return forbidden("A page from another origin cannot use the admin listener.");
    }
    match token {
        Some(token) if bearer(headers).is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into()) => Ok(()),
        Some(_) => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "invalid_token",
            "Send the admin token, as `Authorization: Bearer TOKEN`.",
        )),
        // A page can point its own name at 127.0.0.1, and would then be of the same origin.
        None if host.is_none_or(is_literal_or_localhost) => Ok(()),
        None => forbidden("With no token, the admin listener answers only to an IP address or `localhost`."),
    }
}

fn is_literal_or_localhost(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
