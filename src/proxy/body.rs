//! Reads a request's body into one piece, within the limits on its size and on all bodies together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT};
use http::{HeaderMap, StatusCode};
use pingora::ErrorType;
use pingora_proxy::Session;

use super::{Context, Stop, Tap};
use crate::clock;
use crate::config::Limits;
use crate::error::Refusal;
use crate::json::Object;
use crate::request::{Request, Route};

/// A larger body is scanned and hashed on another thread, where it cannot hold up other clients' tokens.
const INLINE_BYTES: usize = 1 << 20;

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
    /// Bytes count as they come, so that a client cannot take up room by only announcing a body.
    fn add(&mut self, count: usize, limits: &Limits) -> Result<(), Refusal> {
        self.count += count;
        if BUFFERED.fetch_add(count, Ordering::Relaxed) + count > limits.buffered.bytes() {
            return Err(Refusal::unavailable("overloaded", "The gateway has no room for more request bodies."));
        }
        check_size(self.count, limits)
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
    let hidden = Tap::hide_unread(session, size);
    if awaits_continue(session) {
        session.write_continue_response().await.map_err(|_| Stop::ClientLeft)?;
    }
    let (mut body, mut joined) = (Counted::default(), Vec::new());
    while !session.is_body_done() || (hidden > 0 && joined.len() < size) {
        let count = if session.is_body_done() {
            joined.reserve_exact(size + 1 - joined.len());
            let reading = tokio::time::timeout(config.timeouts.client.0, Tap::read_hidden(session, &mut joined));
            Some(reading.await.map_err(|_| too_slow())?).filter(|count| *count > 0).ok_or(Stop::ClientLeft)?
        } else {
            let piece = next_piece(session).await?;
            if hidden == 0 && joined.is_empty() && session.is_body_done() {
                body.add(piece.len(), &config.limits)?;
                body.bytes = piece;
                return Ok(Bytes::from_owner(body));
            }
            joined.reserve((size + 1).saturating_sub(joined.len()));
            joined.extend_from_slice(&piece);
            piece.len()
        };
        body.add(count, &config.limits)?;
        if clock::now() - context.record.started > 10.0 * config.timeouts.client.as_seconds() {
            return Err(too_slow());
        }
    }
    body.bytes = joined.into();
    Ok(Bytes::from_owner(body))
}

async fn next_piece(session: &mut Session) -> Result<Bytes, Stop> {
    let piece = session.downstream_session.read_request_body().await;
    // After an error, nobody can tell where the next request starts.
    match piece.inspect_err(|_| session.set_keepalive(None)) {
        Ok(piece) => Ok(piece.unwrap_or_default()),
        Err(error) if *error.etype() == ErrorType::ReadTimedout => Err(too_slow()),
        Err(error) if error.etype().as_str() == "InvalidChunk" => {
            Err(Refusal::invalid("The request body's chunked encoding is malformed.").into())
        }
        Err(_) => Err(Stop::ClientLeft),
    }
}

fn too_slow() -> Stop {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "slow_client", "The request body came too slowly.").into()
}
