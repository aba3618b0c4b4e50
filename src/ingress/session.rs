//! Pingora's session, as the pipeline's downstream.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::{HeaderValue, StatusCode, Version};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora_proxy::Session;

use super::connection::DownstreamStream;
use super::deadline::within;
use super::lent;
use crate::error::Refusal;
use crate::pipeline::{
    BodyBuffer, BodySink, ClientAddress, Downstream, Exchange, Pumped, ResponsePump, Stop, too_slow,
};

/// Closing on a client that is still sending resets the connection, and it would never see why it was refused.
const LINGER: Duration = Duration::from_secs(5);
/// Resetting an HTTP/2 stream discards what has not left yet, such as the event that says why.
const FLUSH: Duration = Duration::from_millis(100);
/// Closing flushes, which a client that has stopped reading would hold up for ever.
const FAREWELL: Duration = Duration::from_secs(1);

pub struct ClientSession<'a> {
    session: &'a mut Session,
    /// How long each read and write may take. Pingora's timeouts cover neither HTTP/2 reads, a head nor a body's end.
    timeout: Duration,
    is_chunked: bool,
}

pub fn configure(session: &mut Session, timeout: Duration, is_stopping: bool) {
    session.set_read_timeout(Some(timeout));
    session.set_write_timeout(Some(timeout));
    // To Pingora 0 is for ever, which spares it a timer. `deadline` has the real one.
    let keep_alive = session.get_keepalive().filter(|_| !is_stopping).map(|_| 0);
    session.set_keepalive(keep_alive);
}

pub fn address(session: &Session, exchange: &Exchange) -> Option<ClientAddress> {
    Some(exchange.client_address(session.client_addr()?.as_inet()?.ip(), &session.req_header().headers))
}

/// Reads Pingora's error on the client's connection.
pub fn read_failure(error: &pingora::Error) -> Stop {
    match error.etype().as_str() {
        "ReadTimedout" => too_slow().into(),
        "InvalidChunk" => Refusal::invalid("The request body's chunked encoding is malformed.").into(),
        _ => Stop::ClientLeft,
    }
}

impl<'a> ClientSession<'a> {
    pub fn new(session: &'a mut Session, timeout: Duration) -> Self {
        Self { session, timeout, is_chunked: false }
    }

    /// A WebSocket's client may only be listening.
    pub fn allow_silent_websocket(&mut self) {
        if self.session.is_upgrade_req() {
            self.session.set_read_timeout(None);
        }
    }

    /// Ends a request that cannot go on. Returns true if its connection can serve another.
    pub async fn stop(mut self, exchange: &mut Exchange, stop: Stop) -> bool {
        let has_begun = self.session.response_written().is_some_and(|head| head.status != StatusCode::CONTINUE);
        if let Stop::Refused(refusal) = &stop {
            if !has_begun {
                return self.refuse(exchange, refusal).await.is_ok();
            }
            if self.session.is_http2() {
                tokio::time::sleep(FLUSH).await;
            }
        }
        // With no closing chunk, the client cannot take the answer for whole.
        within(FAREWELL, pin!(self.session.shutdown())).await;
        false
    }

    async fn refuse(&mut self, exchange: &mut Exchange, refusal: &Refusal) -> Result<(), Stop> {
        let is_sending = !self.awaits_continue() && refusal.status != StatusCode::REQUEST_TIMEOUT;
        if !is_sending {
            self.session.set_keepalive(None);
        }
        exchange.refuse(self, refusal).await?;
        if is_sending && !self.session.is_http2() {
            let discard = async {
                while DownstreamStream::read_hidden(self.session, &mut Vec::with_capacity(64 * 1024)).await > 0 {}
                self.session.drain_request_body().await
            };
            _ = tokio::time::timeout(LINGER, discard).await;
        }
        Ok(())
    }

    fn awaits_continue(&self) -> bool {
        let expects = self.session.get_header(EXPECT);
        expects.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"))
            && self.session.response_written().is_none()
    }

    async fn read_chunk(&mut self) -> Result<Bytes, Stop> {
        let read = within(self.timeout, pin!(self.session.downstream_session.read_request_body())).await;
        match read.ok_or_else(too_slow)? {
            Ok(chunk) => Ok(chunk.unwrap_or_default()),
            Err(error) => {
                // After an error, nobody can tell where the next request starts.
                self.session.set_keepalive(None);
                Err(read_failure(&error))
            }
        }
    }

    fn cork_if_chunked(&self, is_corked: bool) {
        if self.is_chunked {
            DownstreamStream::set_corked(self.session, is_corked);
        }
    }

    async fn write_body(&mut self, chunk: Bytes, is_last: bool) -> Result<(), Stop> {
        written(self.timeout, pin!(self.session.downstream_session.write_response_body(chunk, is_last))).await
    }
}

async fn written<E>(timeout: Duration, writing: Pin<&mut impl Future<Output = Result<(), E>>>) -> Result<(), Stop> {
    within(timeout, writing).await.and_then(Result::ok).ok_or(Stop::ClientLeft)
}

impl BodySink for ClientSession<'_> {
    fn write(&mut self, chunk: Bytes) -> impl Future<Output = Result<(), Stop>> + Send {
        self.write_body(chunk, false)
    }

    async fn closed(&mut self) {
        if !self.session.is_body_done() {
            // An upload that is passed through is still being sent, and cannot be watched.
            std::future::pending().await
        } else if self.session.is_http2() {
            _ = self.session.read_body_or_idle(true).await;
        } else {
            DownstreamStream::closed(self.session).await;
        }
    }
}

impl Downstream for ClientSession<'_> {
    fn head(&self) -> &RequestHeader {
        self.session.req_header()
    }

    async fn read_body(&mut self, mut buffer: BodyBuffer<'_>) -> Result<Bytes, Stop> {
        let hidden = DownstreamStream::hide_unread(self.session, buffer.declared);
        if self.awaits_continue() {
            self.session.write_continue_response().await.map_err(|_| Stop::ClientLeft)?;
        }
        while !self.session.is_body_done() {
            let chunk = self.read_chunk().await?;
            if hidden == 0 && self.session.is_body_done() {
                return Ok(buffer.finish(chunk)?);
            }
            buffer.push(&chunk)?;
        }
        while hidden > 0 && buffer.received() < buffer.declared {
            let read =
                within(self.timeout, pin!(DownstreamStream::read_hidden(self.session, buffer.room_for(0)))).await;
            if read.ok_or_else(too_slow)? == 0 {
                return Err(Stop::ClientLeft);
            }
            buffer.count()?;
        }
        Ok(buffer.finish(Bytes::new())?)
    }

    async fn write_head(&mut self, mut head: Box<ResponseHeader>, length: Option<u64>) -> Result<(), Stop> {
        self.is_chunked = length.is_none() && self.head().version == Version::HTTP_11;
        if let Some(length) = length {
            head.insert_header(CONTENT_LENGTH, HeaderValue::from(length)).expect("a number");
        } else if self.is_chunked {
            head.insert_header(TRANSFER_ENCODING, HeaderValue::from_static("chunked")).expect("a valid header");
        }
        if DownstreamStream::has_stray_bytes(self.session) {
            self.session.set_keepalive(None);
        }
        self.cork_if_chunked(true);
        let outcome = written(self.timeout, pin!(self.session.downstream_session.write_response_header(head))).await;
        self.cork_if_chunked(false);
        outcome
    }

    async fn finish(&mut self, chunk: Bytes) -> Result<(), Stop> {
        self.cork_if_chunked(true);
        let outcome = self.write_body(chunk, true).await;
        self.cork_if_chunked(false);
        if self.is_chunked && outcome.is_ok() {
            return written(self.timeout, pin!(DownstreamStream::flush(self.session))).await;
        }
        outcome
    }

    async fn run(&mut self, mut pump: Box<ResponsePump>) -> Result<Pumped, Stop> {
        if self.is_chunked {
            return lent::run(self.session, pump, self.timeout).await;
        }
        let outcome = pump.run(self).await;
        Ok((pump, outcome))
    }
}
