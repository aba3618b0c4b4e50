//! Reads a request's body into one piece, within the limits on its size and on all bodies together.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT};
use http::{HeaderMap, StatusCode};
use pingora_proxy::Session;

use super::{Context, Stop, Tap, within};
use crate::clock;
use crate::config::Limits;
use crate::error::Refusal;
use crate::json::Object;
use crate::request::{Request, Route};

/// A larger body is scanned and hashed on another thread, where it cannot hold up other clients' tokens.
const INLINE_BYTES: usize = 1 << 20;
/// The room that a declared length gets on trust. More is counted, and is given only in step with what has come.
const FIRST_ROOM: usize = 128 << 10;

static BUFFERED: AtomicUsize = AtomicUsize::new(0);

pub fn buffered_bytes() -> usize {
    BUFFERED.load(Ordering::Relaxed)
}

/// A body that counts as buffered for as long as any slice of it lives.
#[derive(Default)]
struct Counted {
    bytes: Bytes,
    count: usize,
}

impl Counted {
    fn raise_to(&mut self, count: usize, limits: &Limits) -> Result<(), Refusal> {
        check_size(count, limits)?;
        let more = count.saturating_sub(self.count);
        self.count += more;
        if more > 0 && BUFFERED.fetch_add(more, Ordering::Relaxed) + more > limits.buffered.bytes() {
            return Err(Refusal::unavailable("overloaded", "The gateway has no room for more request bodies."));
        }
        Ok(())
    }

    /// Grows `joined` toward its declared `size` if `adding` bytes would fill it. One byte is left to spare.
    fn make_room(&mut self, joined: &mut Vec<u8>, adding: usize, size: usize, limits: &Limits) -> Result<(), Refusal> {
        let filled = joined.len() + adding;
        if (joined.capacity()..=size).contains(&filled) {
            let room = size.min(FIRST_ROOM.max(8 * filled));
            self.raise_to(if room > FIRST_ROOM { room } else { filled }, limits)?;
            joined.reserve_exact(room + 1 - joined.len());
        }
        Ok(())
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        BUFFERED.fetch_sub(self.count, Ordering::Relaxed);
    }
}

pub fn declared_size(headers: &HeaderMap) -> usize {
    headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0)
}

pub fn check_size(size: usize, limits: &Limits) -> Result<(), Refusal> {
    if size <= limits.body.bytes() {
        return Ok(());
    }
    let message = format!("The request body is over the limit of {}.", limits.body);
    Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
}

pub fn awaits_continue(session: &Session) -> bool {
    let expects =
        session.get_header(EXPECT).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
    expects && session.response_written().is_none()
}

pub async fn read_request(
    session: &mut Session,
    context: &Context,
    route: &'static Route,
) -> Result<Arc<Request>, Stop> {
    let body = read(session, context).await?;
    let (headers, tenant) = (session.req_header().headers.clone(), context.record.tenant.clone());
    let request = if route.prompt.is_empty() {
        Request::new(route, headers, Object::default(), tenant)
    } else if body.len() <= INLINE_BYTES {
        Request::parse(route, headers, body, tenant)
    } else {
        let hash = context.settings.policies.values().any(|policy| policy.reads_prompt);
        let parse =
            move || Request::parse(route, headers, body, tenant).inspect(|request| _ = hash.then(|| request.prompt()));
        tokio::task::spawn_blocking(parse).await.map_err(|_| super::admit::stopping())?
    };
    Ok(Arc::new(request?))
}

async fn read(session: &mut Session, context: &Context) -> Result<Bytes, Stop> {
    let (config, size) = (&context.settings.config, declared_size(&session.req_header().headers));
    let (limits, patience) = (&config.limits, config.timeouts.client.0);
    let hidden = Tap::hide_unread(session, size);
    if awaits_continue(session) {
        session.write_continue_response().await.map_err(|_| Stop::ClientLeft)?;
    }
    let (mut body, mut joined) = (Counted::default(), Vec::new());
    while !session.is_body_done() || (hidden > 0 && joined.len() < size) {
        if session.is_body_done() {
            body.make_room(&mut joined, 0, size, limits)?;
            if within(patience, pin!(Tap::read_hidden(session, &mut joined))).await.ok_or_else(too_slow)? == 0 {
                return Err(Stop::ClientLeft);
            }
        } else {
            // Pingora's read timeout does nothing on HTTP/2.
            let piece = within(patience, pin!(next_piece(session))).await.ok_or_else(too_slow)??;
            if hidden == 0 && joined.is_empty() && session.is_body_done() {
                body.raise_to(piece.len(), limits)?;
                body.bytes = piece;
                return Ok(Bytes::from_owner(body));
            }
            body.make_room(&mut joined, piece.len(), size, limits)?;
            joined.extend_from_slice(&piece);
        }
        body.raise_to(joined.len(), limits)?;
        check_pace(context)?;
    }
    body.bytes = joined.into();
    Ok(Bytes::from_owner(body))
}

async fn next_piece(session: &mut Session) -> Result<Bytes, Stop> {
    let piece = session.downstream_session.read_request_body().await;
    // After an error, nobody can tell where the next request starts.
    piece.inspect_err(|_| session.set_keepalive(None)).map(Option::unwrap_or_default).map_err(|error| failure(&error))
}

/// Reads Pingora's error on the client's connection.
pub fn failure(error: &pingora::Error) -> Stop {
    match error.etype().as_str() {
        "ReadTimedout" => too_slow().into(),
        "InvalidChunk" => Refusal::invalid("The request body's chunked encoding is malformed.").into(),
        _ => Stop::ClientLeft,
    }
}

/// Ends an upload that trickles.
pub fn check_pace(context: &Context) -> Result<(), Refusal> {
    let allowed = 10.0 * context.settings.config.timeouts.client.as_seconds();
    if clock::now() - context.record.started - context.record.queued <= allowed { Ok(()) } else { Err(too_slow()) }
}

pub fn too_slow() -> Refusal {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "slow_client", "The request body came too slowly.")
}
