//! Who may use the admin listener, and who may make a trainer's calls on the client listener.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::trainer::Caller;
use crate::control::Settings;
use crate::error::Refusal;
use crate::pipeline::{Client, bearer};

pub fn check(headers: &HeaderMap, token: Option<&str>) -> Result<(), Refusal> {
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

/// Trainers send no key, so the address of their connection vouches for them.
pub fn check_trainer(headers: &HeaderMap, address: Option<IpAddr>, settings: &Settings) -> Result<Caller, Refusal> {
    let has_any = |names: &[&str]| names.iter().any(|name| headers.contains_key(*name));
    let is_listed = |caller: &Caller| settings.config.pools.values().any(|pool| caller.may_control(pool));
    let Some(caller) = address.map(Caller::Trainer).filter(is_listed) else {
        return forbidden("This address is not among any pool's `trainers`.");
    };
    // A browser or a proxy on a trainer's host would lend that address to others.
    if has_any(&["origin", "sec-fetch-site"]) {
        return forbidden("A web page cannot make a trainer's calls.");
    }
    if has_any(&["forwarded", "x-forwarded-for", "x-real-ip", "via"]) {
        return forbidden("A trainer's calls cannot come through a proxy.");
    }
    let mut client = Client::unknown();
    client.authenticate(headers, settings)?;
    if client.is_trusted() { Ok(caller) } else { forbidden("A trainer's calls need a trusted key.") }
}

fn forbidden<T>(message: &str) -> Result<T, Refusal> {
    Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message))
}

fn is_literal_or_localhost(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
