//! Holds back what a stream sends before its first token, so that a failure until then can be retried unseen.

use bytes::{Bytes, BytesMut};
use http::StatusCode;

use super::failure::Cause;
use crate::clock;
use crate::engine::sglang;
use crate::fleet::Lease;
use crate::json::{Object, Value};
use crate::request::Kind;
use crate::upstream::Reply;

/// A Responses stream first repeats the instructions and tools, twice. Past this, the client gets what there is.
const MAX_HELD: usize = 512 << 10;

/// What one event means for the hold. Whatever is not known to be empty counts as a token.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    /// It is sent before prefill.
    Early,
    /// It shows that prefill is over, but has no text, like a chunk with only a role.
    Empty,
    Token,
    Error(StatusCode),
}

/// Reads up to the first token or error, and leaves all that it has read in `reply`. Gives an error's status.
pub async fn hold(reply: &mut Reply, lease: &mut Lease, kind: Kind) -> Result<Option<StatusCode>, Cause> {
    let ends_by_closing = reply.ends_by_closing();
    let mut held = BytesMut::new();
    let mut line_start = 0;
    let mut event = Event::Early;
    while matches!(event, Event::Early | Event::Empty) && held.len() < MAX_HELD {
        let chunk = reply.next().await?;
        if chunk.is_empty() {
            if ends_by_closing || held.is_empty() {
                return Err(Cause::broken("it closed the stream before a token"));
            }
            break;
        }
        let chunk_start = held.len();
        held.extend_from_slice(&chunk);
        for line_end in memchr::memchr_iter(b'\n', &chunk).map(|at| chunk_start + at) {
            let line = &held[std::mem::replace(&mut line_start, line_end + 1)..line_end];
            match line.strip_prefix(b"data:").map(|data| Event::of(data, kind)) {
                None | Some(Event::Early) => {}
                Some(Event::Empty) => event = Event::Empty,
                Some(last) => {
                    event = last;
                    break;
                }
            }
        }
        if matches!(event, Event::Empty | Event::Token) {
            let now = clock::now();
            lease.first_token(now);
            lease.heartbeat(now);
        }
    }
    reply.unread(held.freeze());
    Ok(if let Event::Error(status) = event { Some(status) } else { None })
}

/// The status of the error that an event's data reports, if it does.
pub fn error_in(data: &[u8], kind: Kind) -> Option<StatusCode> {
    if let Event::Error(status) = Event::of(data, kind) { Some(status) } else { None }
}

impl Event {
    fn of(data: &[u8], kind: Kind) -> Self {
        let Ok(event) = Object::parse(Bytes::copy_from_slice(data)) else { return Self::Token };
        let has_named_events = matches!(kind, Kind::Responses | Kind::Messages);
        let response = event.get("response").and_then(|response| event.nested(response)).unwrap_or_default();
        if let Some(error) = event.get("error").or(response.get("error")) {
            // Named events are sent for the engine's faults and the request's alike, so only one that says is retried.
            let unstated = if has_named_events { Self::Token } else { Self::Error(StatusCode::INTERNAL_SERVER_ERROR) };
            return error_status(error).map_or(unstated, Self::Error);
        }
        if let Some(status) = sglang::reply::abort_status(&event) {
            return Self::Error(status);
        }
        let content = match kind {
            Kind::Responses | Kind::Messages => event.get("delta"),
            Kind::Generate => event.get("output_ids").filter(|ids| !says_nothing(*ids, 0)).or(event.get("text")),
            Kind::Chat | Kind::Completion | Kind::Pooling | Kind::Utility => event.get("choices"),
        };
        let name = event.get("type").and_then(Value::as_str);
        match content {
            Some(content) if says_nothing(content, 3) => Self::Empty,
            None if has_named_events && name.is_none_or(|name| is_early(&name)) => Self::Early,
            _ => Self::Token,
        }
    }
}

fn is_early(name: &str) -> bool {
    matches!(name, "ping" | "response.created" | "response.queued" | "response.in_progress")
        || name.ends_with("_start")
        || name.ends_with(".added")
}

/// Whether a value holds only blanks and labels, looking `depth` levels into it.
fn says_nothing(value: Value, depth: u8) -> bool {
    match value.text() {
        b"null" | b"\"\"" | b"[]" | b"{}" => true,
        [b'[', ..] if depth > 0 => {
            let mut is_blank = true;
            value.for_each_item(|item| is_blank &= says_nothing(item, depth - 1));
            is_blank
        }
        [b'{', ..] if depth > 0 => {
            let mut is_blank = true;
            value.for_each_field(|name, field| {
                is_blank &= matches!(name, "role" | "type" | "index") || says_nothing(field, depth - 1);
            });
            is_blank
        }
        _ => false,
    }
}

/// The status that an error's `code` or `type` stands for.
fn error_status(error: Value) -> Option<StatusCode> {
    let (mut coded, mut named) = (None, None);
    error.for_each_field(|name, value| {
        if name == "code" {
            coded = value.as_number().filter(|code| (400.0..600.0).contains(code)).map(|code| code as u16);
        }
        if matches!(name, "code" | "type") {
            named = named.or(match value.as_str().as_deref() {
                Some("invalid_request_error" | "BadRequestError") => Some(400),
                Some("rate_limit_error" | "rate_limit_exceeded") => Some(429),
                Some("api_error" | "server_error" | "internal_error" | "InternalServerError") => Some(500),
                Some("overloaded_error") => Some(503),
                _ => None,
            });
        }
    });
    StatusCode::from_u16(coded.or(named)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_to_be_empty_is_held() {
        let error = |status| Event::Error(StatusCode::from_u16(status).unwrap());
        for (kind, data, expected) in [
            (Kind::Chat, r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#, Event::Empty),
            (Kind::Chat, r#"{"choices":[{"delta":{"role":"assistant","content":"a"}}]}"#, Event::Token),
            (Kind::Chat, r#"{"choices":[{"delta":{"tool_calls":[{"index":0}]}}]}"#, Event::Token),
            (Kind::Chat, r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#, Event::Token),
            (Kind::Chat, r#"{"error":{"type":"BadRequestError"}}"#, error(400)),
            (Kind::Chat, r#"{"error":"no"}"#, error(500)),
            (Kind::Chat, "[DONE]", Event::Token),
            (Kind::Completion, r#"{"choices":[{"text":"","logprobs":null}]}"#, Event::Empty),
            (Kind::Generate, r#"{"text":"","output_ids":[7]}"#, Event::Token),
            (Kind::Generate, r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":503}}}"#, error(503)),
            (Kind::Generate, r#"{"meta_info":{"finish_reason":{"type":"abort","status_code":null}}}"#, Event::Token),
            (Kind::Messages, r#"{"type":"message_start","message":{"id":"delta"}}"#, Event::Early),
            (Kind::Messages, r#"{"delta":{"type":"text_delta","text":""}}"#, Event::Empty),
            (Kind::Messages, r#"{"type":"error","error":{"type":"overloaded_error"}}"#, error(503)),
            (Kind::Responses, r#"{"type":"response.created","response":{"error":null}}"#, Event::Early),
            (Kind::Responses, r#"{"type":"response.completed","response":{}}"#, Event::Token),
            (Kind::Responses, r#"{"response":{"error":{"code":"server_error"}}}"#, error(500)),
            (Kind::Responses, r#"{"response":{"error":{"code":"odd"}}}"#, Event::Token),
        ] {
            assert_eq!(Event::of(data.as_bytes(), kind), expected, "{data}");
        }
    }
}
