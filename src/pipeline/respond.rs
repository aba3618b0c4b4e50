//! The answers that the gateway makes itself.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, StatusCode, Version};
use pingora::http::ResponseHeader;
use serde_json::{Value, json};

use super::headers::set;
use super::pump::ResponsePump;
use crate::control::Gateway;
use crate::error::{Refusal, Retry};
use crate::upstream::Reply;

/// A worker's error that must become an event is read whole, within these limits.
const MAX_ERROR: usize = 1 << 20;
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);
/// Told to wait longer, some SDKs sleep for hours, and others retry at once. All of them obey `x-should-retry`.
const MAX_SDK_WAIT_SECONDS: u32 = 61;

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
    Box::new(head)
}

pub fn refusal_head(refusal: &Refusal) -> Box<ResponseHeader> {
    let mut head = json_head(refusal.status);
    match (refusal.status.as_u16(), refusal.retry) {
        (401, _) => set(&mut head, WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        (405, _) => set(&mut head, ALLOW, HeaderValue::from_static("POST")),
        (429 | 503, Retry::AfterSeconds(seconds)) => set(&mut head, RETRY_AFTER, seconds.into()),
        _ => {}
    }
    if !matches!(refusal.retry, Retry::AfterSeconds(..=MAX_SDK_WAIT_SECONDS)) {
        set(&mut head, HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false"));
    }
    head
}

/// The head of a stream that must begin before any worker has answered.
pub fn stream_head() -> Box<ResponseHeader> {
    let mut head = ResponseHeader::build_no_case(StatusCode::OK, Some(6)).expect("a valid status");
    set(&mut head, CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    set(&mut head, CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Box::new(head)
}

/// Anthropic's SDKs raise on the event's name, and OpenAI's on the `error` in its data.
pub fn error_event(data: &str) -> Bytes {
    format!("event: error\ndata: {data}\n\n").into()
}

/// The event for a reply that is not a stream, with the worker's own error if it has one in any engine's shape.
pub async fn reply_as_event(reply: &mut Reply) -> Bytes {
    let body = tokio::time::timeout(ERROR_TIMEOUT, reply.collect(MAX_ERROR)).await;
    let body = body.ok().and_then(Result::ok).unwrap_or_default();
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    let error = match &document["error"] {
        error if error["message"].is_string() => error.clone(),
        Value::String(message) => json!({"message": message, "code": reply.status.as_u16()}),
        _ if document["message"].is_string() => document,
        _ => {
            let message = format!("The worker answered {}, and not with a stream.", reply.status);
            return error_event(&Refusal::new(StatusCode::BAD_GATEWAY, "worker_failed", message).to_json());
        }
    };
    error_event(&json!({"error": error, "type": "error"}).to_string())
}

/// The event that tells a stream's reader why it is cut, if one can be written.
pub fn cut_event(pump: &ResponsePump, version: Version, refusal: &Refusal) -> Option<Bytes> {
    let ending = match version {
        _ if !pump.answer.reply.is_event_stream => return None,
        _ if pump.inspector.is_between_events() => "",
        // Half an event is better left unfinished, but HTTP/1.0 has no other way to show a cut.
        Version::HTTP_10 => "\n\n",
        _ => return None,
    };
    Some([ending.as_bytes(), &error_event(&refusal.to_json())].concat().into())
}
