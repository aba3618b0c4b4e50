//! The one place where the gateway writes answers of its own.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, StatusCode};
use pingora::ErrorType;
use pingora::http::ResponseHeader;
use pingora_proxy::Session;

use super::headers::{self, set};
use super::{Context, Stop, Tap, body, within};

/// Closing on a client that is still sending resets the connection, and it would never see why it was refused.
const LINGER: Duration = Duration::from_secs(5);
/// Resetting an HTTP/2 stream discards what has not left yet, such as the event that says why.
const FLUSH: Duration = Duration::from_millis(100);
/// Closing flushes, which a client that has stopped reading would hold up for ever.
const FAREWELL: Duration = Duration::from_secs(1);

pub async fn json(session: &mut Session, context: &mut Context, status: StatusCode, body: Bytes) -> Result<(), Stop> {
    let mut head = ResponseHeader::build_no_case(status, Some(6)).expect("a valid status");
    set(&mut head, CONTENT_TYPE, HeaderValue::from_static("application/json"));
    set(&mut head, CONTENT_LENGTH, body.len().into());
    match status.as_u16() {
        401 => set(&mut head, WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        405 => set(&mut head, ALLOW, HeaderValue::from_static("POST")),
        429 | 503 => set(&mut head, RETRY_AFTER, 1.into()),
        _ => {}
    }
    headers::for_client(&mut head, context);
    context.client.release();
    let body = if session.req_header().method == Method::HEAD { Bytes::new() } else { body };
    write_head(session, context, Box::new(head)).await?;
    write(session, context, body, true).await
}

/// Pingora's write timeout covers neither a head nor a body's end.
pub async fn write_head(session: &mut Session, context: &Context, head: Box<ResponseHeader>) -> Result<(), Stop> {
    let writing = pin!(session.downstream_session.write_response_header(head));
    within(context.settings.config.timeouts.client.0, writing).await.and_then(Result::ok).ok_or(Stop::ClientLeft)
}

pub async fn write(session: &mut Session, context: &Context, piece: Bytes, is_last: bool) -> Result<(), Stop> {
    let writing = pin!(session.downstream_session.write_response_body(piece, is_last));
    within(context.settings.config.timeouts.client.0, writing).await.and_then(Result::ok).ok_or(Stop::ClientLeft)
}

/// Ends a request that cannot go on, and says whether its connection can serve another.
pub async fn stop(session: &mut Session, context: &mut Context, stop: Stop) -> bool {
    let has_begun = session.response_written().is_some_and(|head| head.status != StatusCode::CONTINUE);
    let Stop::Refused(refusal) = stop else {
        context.record.status = StatusCode::from_u16(499).expect("a valid status");
        within(FAREWELL, pin!(session.shutdown())).await;
        return false;
    };
    context.record.cause = Some(refusal.code);
    if has_begun {
        context.record.status = refusal.status;
        if session.is_http2() {
            tokio::time::sleep(FLUSH).await;
        }
        // With no closing chunk, the client cannot take the answer for whole.
        within(FAREWELL, pin!(session.shutdown())).await;
        return false;
    }
    let is_sending = !body::awaits_continue(session) && refusal.status != StatusCode::REQUEST_TIMEOUT;
    if !is_sending {
        session.set_keepalive(None);
    }
    if json(session, context, refusal.status, refusal.to_json().into()).await.is_err() {
        return false;
    }
    if is_sending && !session.is_http2() {
        let discard = async {
            while Tap::read_hidden(session, &mut Vec::with_capacity(64 * 1024)).await > 0 {}
            session.drain_request_body().await
        };
        _ = tokio::time::timeout(LINGER, discard).await;
    }
    true
}

/// Ends when the client goes away.
pub async fn client_left(session: &mut Session) -> Stop {
    // Pingora's error for a byte after the body, such as a stray line end or a pipelined request. Closing after this
    // answer tells the client to send the rest again.
    while session.read_body_or_idle(true).await.is_err_and(|error| *error.etype() == ErrorType::ConnectError) {
        session.set_keepalive(None);
    }
    Stop::ClientLeft
}
