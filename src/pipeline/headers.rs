//! Which headers cross the gateway in each direction, and which it adds.

use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use pingora::http::ResponseHeader;
use smallvec::SmallVec;

use super::client::{Client, REQUEST_ID};
use super::edge::is_forwarding_header;
use crate::control::Tenant;
use crate::engine::sanitize;
use crate::observe::{Summary, TargetName};
use crate::quota::{self, Millis, Reservation, Standing};
use crate::request::RANK_HEADER;
use crate::upstream::is_hop_by_hop;

const REQUEST_LIMITS: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit-requests"),
    HeaderName::from_static("x-ratelimit-remaining-requests"),
    HeaderName::from_static("x-ratelimit-reset-requests"),
];
const TOKEN_LIMITS: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit-tokens"),
    HeaderName::from_static("x-ratelimit-remaining-tokens"),
    HeaderName::from_static("x-ratelimit-reset-tokens"),
];

/// Calls `send` with each header for the worker, apart from those that frame the message.
pub fn for_worker(
    sent: &HeaderMap,
    client: &Client,
    key: Option<&str>,
    rank: Option<i64>,
    mut send: impl FnMut(&str, &[&[u8]]),
) {
    let trusted = client.is_trusted();
    let options = sent.get(CONNECTION).and_then(|options| options.to_str().ok()).unwrap_or_default();
    for (name, value) in sent {
        let is_ours = matches!(
            name.as_str(),
            "host"
                | "content-encoding"
                | "content-length"
                | "content-type"
                | "expect"
                | "accept-encoding"
                | "authorization"
                | "x-api-key"
                | "x-request-id"
        );
        let is_an_option = || options.split(',').any(|option| option.trim().eq_ignore_ascii_case(name.as_str()));
        let is_unsafe = || is_forwarding_header(name.as_str()) || sanitize::strips_header(name, trusted);
        if !(is_ours || is_hop_by_hop(name) || is_unsafe() || is_an_option()) {
            send(name.as_str(), &[value.as_bytes()]);
        }
    }
    if let Some(rank) = rank {
        send(RANK_HEADER, &[itoa::Buffer::new().format(rank).as_bytes()]);
    }
    // vLLM names its request after this, so an untrusted client must not choose it.
    if trusted || !sent.contains_key(REQUEST_ID) {
        send(REQUEST_ID.as_str(), &[client.request_id.as_bytes()]);
    }
    // A client's own key goes on only where the gateway has none in either direction. Engines know no `x-api-key`.
    match (key, sent.get(AUTHORIZATION), sent.get("x-api-key")) {
        (Some(key), ..) => send("authorization", &[b"Bearer ", key.as_bytes()]),
        _ if client.tenant.is_some() => {}
        (None, Some(own), _) => send("authorization", &[own.as_bytes()]),
        (None, None, Some(own)) => send("authorization", &[b"Bearer ", own.as_bytes()]),
        (None, None, None) => {}
    }
}

/// Writes each header as a line of HTTP/1.1.
pub fn appending_to(head: &mut Vec<u8>) -> impl FnMut(&str, &[&[u8]]) {
    |name, value| {
        let parts = [name.as_bytes(), b": "].into_iter().chain(value.iter().copied()).chain([&b"\r\n"[..]]);
        parts.for_each(|part| head.extend_from_slice(part));
    }
}

/// Adds the gateway's own headers to an answer. They name the workers of a summary that is to be `shown`.
pub fn for_client(head: &mut ResponseHeader, client: &Client, shown: Option<&Summary>) {
    while let Some(name) = head.headers.keys().find(|name| speaks_for_gateway(name.as_str(), client)).cloned() {
        head.remove_header(&name);
    }
    set(head, REQUEST_ID, client.request_id.clone());
    client.cors.stamp(head);
    if let Some(tenant) = client.tenant.as_ref().filter(|tenant| tenant.allowance.is_limited()) {
        show_limits(head, tenant, client.reservation.as_ref());
    }
    if head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
        // nginx would otherwise pass the tokens on in lumps.
        set(head, HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no"));
    }
    if let Some(summary) = shown {
        show(head, ["x-shunter-worker", "x-shunter-rank"], &summary.target);
        show(head, ["x-shunter-prefill-worker", "x-shunter-prefill-rank"], &summary.prefill);
    }
}

/// Whether a worker's header would pass for the gateway's word. The engines allow every origin, and a hosted API's
/// limits are not the tenant's.
fn speaks_for_gateway(name: &str, client: &Client) -> bool {
    name.starts_with("access-control-")
        || (client.tenant.is_some() && (name.starts_with("x-ratelimit-") || name.starts_with("anthropic-ratelimit-")))
}

/// OpenAI has one set of headers for tokens, so it goes to the limit that has fewer left.
fn show_limits(head: &mut ResponseHeader, tenant: &Tenant, reservation: Option<&Reservation>) {
    let [requests, minute, day] = tenant.quota.ledger.lock().standings(&tenant.allowance, quota::now());
    // A guess at this answer's length would tell a client to wait for tokens that it has not used.
    let guessed = reservation.map_or(0, Reservation::guessed);
    let tokens = minute.into_iter().chain(day).map(|it| Standing { used: it.used.saturating_sub(guessed), ..it });
    let tokens = tokens.min_by_key(Standing::remaining);
    for ([limit, remaining, reset], standing) in [(REQUEST_LIMITS, requests), (TOKEN_LIMITS, tokens)] {
        if let Some(standing) = standing {
            set(head, limit, standing.allowed.into());
            set(head, remaining, standing.remaining().into());
            set(head, reset, duration(standing.reset));
        }
    }
}

/// A time as OpenAI writes it, which is as Go does: `12ms`, `59s`, `6m0s` or `2h0m5s`.
fn duration(time: Millis) -> HeaderValue {
    let seconds = time.div_ceil(1000);
    let parts: &[(u64, &str)] = match seconds {
        _ if (1..1000).contains(&time) => &[(time, "ms")],
        ..60 => &[(seconds, "s")],
        60..3600 => &[(seconds / 60, "m"), (seconds % 60, "s")],
        _ => &[(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")],
    };
    let mut text = SmallVec::<[u8; 16]>::new();
    for (number, unit) in parts {
        text.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes());
        text.extend_from_slice(unit.as_bytes());
    }
    HeaderValue::from_bytes(&text).expect("digits and letters")
}

fn show(head: &mut ResponseHeader, [worker, rank]: [&'static str; 2], target: &Option<TargetName>) {
    if let Some(target) = target
        && let Ok(url) = HeaderValue::from_str(&target.url)
    {
        set(head, HeaderName::from_static(worker), url);
        set(head, HeaderName::from_static(rank), target.rank.into());
    }
}

pub fn set(head: &mut ResponseHeader, name: HeaderName, value: HeaderValue) {
    head.insert_header(name, value).expect("a name and a value that are already valid");
}
