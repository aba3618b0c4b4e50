//! Which headers cross the gateway in each direction, and which it adds.

use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use pingora::http::ResponseHeader;

use super::client::{Client, REQUEST_ID};
use crate::engine::sanitize;
use crate::observe::{Summary, TargetName};
use crate::request::RANK_HEADER;
use crate::upstream::is_hop_by_hop;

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
        if !(is_ours || is_hop_by_hop(name) || sanitize::strips_header(name, trusted) || is_an_option()) {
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
    set(head, REQUEST_ID, client.request_id.clone());
    if head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
        // nginx would otherwise pass the tokens on in lumps.
        set(head, HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no"));
    }
    if let Some(summary) = shown {
        show(head, ["x-shunter-worker", "x-shunter-rank"], &summary.target);
        show(head, ["x-shunter-prefill-worker", "x-shunter-prefill-rank"], &summary.prefill);
    }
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
