//! The answers that the gateway makes itself.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode, Version};
use pingora::http::ResponseHeader;

use super::headers::set;
use super::pump::ResponsePump;
use crate::control::Gateway;
use crate::error::Refusal;

pub const ALIVE: Bytes = Bytes::from_static(br#"{"status":"alive"}"#);

pub fn readiness(gateway: &Gateway) -> Result<Bytes, Refusal> {
    if gateway.stopping.load(Ordering::Relaxed) {
        return Err(Refusal::stopping());
    }
    if !gateway.snapshot.load().pools.iter().any(|served| served.pool.can_serve()) {
        return Err(Refusal::unavailable("no_worker", "No pool has a worker up."));
    }
    Ok(Bytes::from_static(br#"{"status":"ready"}"#))
}

pub fn json_head(status: StatusCode) -> Box<ResponseHeader> {
    let mut head = ResponseHeader::build_no_case(status, Some(6)).expect("a valid status");
    set(&mut head, CONTENT_TYPE, HeaderValue::from_static("application/json"));
    match status.as_u16() {
        401 => set(&mut head, WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        405 => set(&mut head, ALLOW, HeaderValue::from_static("POST")),
        429 | 503 => set(&mut head, RETRY_AFTER, 1.into()),
        _ => {}
    }
    Box::new(head)
}

/// The event that tells a stream's reader why it is cut, if one can be written.
pub fn error_event(pump: &ResponsePump, version: Version, refusal: &Refusal) -> Option<Bytes> {
    let ending = match version {
        _ if !pump.answer.reply.is_event_stream => return None,
        _ if pump.inspector.is_between_events() => "",
        // Half an event is better left unfinished, but HTTP/1.0 has no other way to show a cut.
        Version::HTTP_10 => "\n\n",
        _ => return None,
    };
    Some(format!("{ending}event: error\ndata: {}\n\n", refusal.to_json()).into())
}
