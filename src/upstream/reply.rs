//! A worker's reply. Read to its end, it gives the connection back; dropped sooner, it closes it, which is how an
//! engine is told to stop.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use http::{HeaderName, HeaderValue, StatusCode};
use pingora::http::ResponseHeader;

use super::connection::{Connection, MAX_HEAD, READ_BYTES};
use super::framing::Framing;
use super::idle::IdleConnections;

const MAX_READ: usize = 256 << 10;

pub struct Reply {
    pub status: StatusCode,
    pub is_event_stream: bool,
    /// The status and the headers that are meant for the client, until someone takes them.
    pub head: Option<Box<ResponseHeader>>,
    /// The part of the body that has been read ahead.
    ahead: Bytes,
    framing: Framing,
    read_size: usize,
    connection: Option<Connection>,
    /// Where the connection goes, if it can be used again.
    home: Option<Arc<IdleConnections>>,
}

/// Headers that describe one connection and must not cross to the next.
pub fn is_hop_by_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
        || name.starts_with("proxy-")
}

impl Reply {
    pub(super) async fn read(mut connection: Connection, home: Option<Arc<IdleConnections>>) -> io::Result<Self> {
        loop {
            match Self::parse_head(&mut connection)? {
                Some((reply, _)) if reply.status.is_informational() => {}
                Some((reply, keeps_alive)) => {
                    return Ok(Self { connection: Some(connection), home: home.filter(|_| keeps_alive), ..reply });
                }
                None if connection.buffer.len() > MAX_HEAD => return Err(malformed("over 64 KiB")),
                None => connection.fill(READ_BYTES).await?,
            }
        }
    }

    fn parse_head(connection: &mut Connection) -> io::Result<Option<(Self, bool)>> {
        let mut headers = [MaybeUninit::uninit(); 128];
        let mut parsed = httparse::Response::new(&mut []);
        let parser = httparse::ParserConfig::default();
        let outcome = parser.parse_response_with_uninit_headers(&mut parsed, &connection.buffer, &mut headers);
        let httparse::Status::Complete(length) = outcome.map_err(malformed)? else { return Ok(None) };

        let status = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(malformed)?;
        let mut head = ResponseHeader::build_no_case(status, Some(parsed.headers.len() + 4)).map_err(malformed)?;
        let (mut framing, mut keeps_alive, mut is_event_stream) =
            (Framing::UntilClose, parsed.version == Some(1), false);
        for header in &*parsed.headers {
            let name = HeaderName::from_bytes(header.name.as_bytes()).map_err(malformed)?;
            let value = HeaderValue::from_bytes(header.value).map_err(malformed)?;
            let text = || value.to_str().unwrap_or_default();
            let says = |word: &str| text().split([',', ';']).any(|part| part.trim().eq_ignore_ascii_case(word));
            match name.as_str() {
                "transfer-encoding" if says("chunked") => framing = Framing::ChunkSize,
                "content-length" if framing == Framing::UntilClose => {
                    framing = Framing::Length(text().parse().map_err(malformed)?);
                }
                "content-length" if matches!(framing, Framing::Length(first) if text().parse() != Ok(first)) => {
                    return Err(malformed("two lengths that differ"));
                }
                "connection" => keeps_alive &= !says("close"),
                "content-length" | "date" => {}
                _ if is_hop_by_hop(&name) => {}
                other => {
                    is_event_stream |= other == "content-type" && says("text/event-stream");
                    head.append_header(name, value).map_err(malformed)?;
                }
            }
        }
        if matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            framing = Framing::DONE;
        }
        connection.buffer.advance(length);
        let (head, ahead) = (Some(Box::new(head)), Bytes::new());
        let reply =
            Self { status, is_event_stream, head, ahead, framing, read_size: READ_BYTES, connection: None, home: None };
        Ok(Some((reply, keeps_alive && framing != Framing::UntilClose)))
    }

    /// The bytes that `next` has yet to give, if the worker said.
    pub fn remaining(&self) -> Option<u64> {
        let Framing::Length(unread) = self.framing else { return None };
        Some(unread + self.ahead.len() as u64)
    }

    /// Whether the worker ends the body by closing, so that a cut looks like the end.
    pub fn ends_by_closing(&self) -> bool {
        self.framing == Framing::UntilClose
    }

    /// Waits until the body has begun, or has turned out empty. Safe to cancel.
    pub async fn peek(&mut self) -> io::Result<()> {
        self.ahead = self.next().await?;
        Ok(())
    }

    /// The start of the body, as far as `peek`, `unread` or `replace_body` has it ready.
    pub fn peeked(&self) -> &[u8] {
        &self.ahead
    }

    /// Puts back what `next` has given.
    pub fn unread(&mut self, body: Bytes) {
        self.ahead = body;
    }

    /// All the body that has arrived, which is empty only at the end. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        let mut chunk = std::mem::take(&mut self.ahead);
        while chunk.is_empty()
            && let Some(connection) = &mut self.connection
        {
            chunk = self.framing.decode(&mut connection.buffer)?;
            connection.release_buffer();
            if self.framing == Framing::DONE {
                self.release();
            } else if chunk.is_empty() {
                // Reads grow while the worker fills them, so a large answer takes few and a token stream little room.
                match connection.fill(self.read_size).await {
                    Err(error)
                        if error.kind() == io::ErrorKind::UnexpectedEof && self.framing == Framing::UntilClose =>
                    {
                        self.framing = Framing::DONE;
                    }
                    Err(error) => return Err(error),
                    Ok(()) if connection.buffer.len() < self.read_size => {}
                    Ok(()) => self.read_size = MAX_READ.min(self.read_size * 8),
                }
            }
        }
        Ok(chunk)
    }

    /// The rest of the body at once, of at most `limit` bytes.
    pub async fn collect(&mut self, limit: usize) -> io::Result<Bytes> {
        let first = self.next().await?;
        if self.remaining() == Some(0) {
            return Ok(first);
        }
        let mut whole = first.to_vec();
        while self.remaining() != Some(0) {
            whole.extend_from_slice(&self.next().await?);
            if whole.len() > limit {
                return Err(io::Error::other(format!("an answer of over {limit} bytes")));
            }
        }
        Ok(whole.into())
    }

    /// Makes `body` what is left to read.
    pub fn replace_body(&mut self, body: Bytes) {
        (self.ahead, self.framing, self.connection) = (body, Framing::DONE, None);
    }

    fn release(&mut self) {
        if let (Some(connection), Some(home)) = (self.connection.take(), self.home.take())
            && connection.buffer.is_empty()
        {
            home.keep(connection);
        }
    }
}

fn malformed(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a malformed response head: {cause}"))
}
