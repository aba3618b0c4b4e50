//! Reads a request's body into one piece, within the limits on its size and on all bodies together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT};
use http::{HeaderMap, StatusCode};
use pingora::ErrorType;
use pingora_proxy::Session;

use super::{Context, Stop};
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
    let config = &context.settings.config;
    if awaits_continue(session) {
        session.write_continue_response().await.map_err(|_| Stop::ClientLeft)?;
    }
    let too_slow = || Refusal::new(StatusCode::REQUEST_TIMEOUT, "slow_client", "The request body came too slowly.");
    let (mut body, mut joined) = (Counted::default(), Vec::new());
    while !session.is_body_done() {
        let piece = session.downstream_session.read_request_body().await;
        // After an error, nobody can tell where the next request starts.
        let piece = match piece.inspect_err(|_| session.set_keepalive(None)) {
            Ok(piece) => piece.unwrap_or_default(),
            Err(error) if *error.etype() == ErrorType::ReadTimedout => return Err(too_slow().into()),
            Err(error) if error.etype().as_str() == "InvalidChunk" => {
                return Err(Refusal::invalid("The request body's chunked encoding is malformed.").into());
            }
            Err(_) => return Err(Stop::ClientLeft),
        };
        // Counted as it comes, so that a client cannot take up room by only announcing a body.
        body.count += piece.len();
        if BUFFERED.fetch_add(piece.len(), Ordering::Relaxed) + piece.len() > config.limits.buffered.bytes() {
            return Err(Refusal::unavailable("overloaded", "The gateway has no room for more request bodies.").into());
        }
        check_size(body.count, &config.limits)?;
        if joined.is_empty() && session.is_body_done() {
            body.bytes = piece;
            return Ok(Bytes::from_owner(body));
        }
        if clock::now() - context.record.started > 10.0 * config.timeouts.client.as_seconds() {
            return Err(too_slow().into());
        }
        if joined.is_empty() {
            joined.reserve_exact(declared_size(&session.req_header().headers));
        }
        joined.extend_from_slice(&piece);
    }
    body.bytes = joined.into();
    Ok(Bytes::from_owner(body))
}
