//! Where an answer's pieces go: to Pingora's session, or straight into the connection under it.

use std::io::{self, Cursor, Write};
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use pingora::protocols::Stream;
use pingora_proxy::Session;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::respond::client_left;
use super::{Tap, within};

pub trait Outlet {
    /// Says whether the client took it.
    fn write(&mut self, piece: Bytes) -> impl Future<Output = bool> + Send;

    /// Ends when the client goes away. Safe to cancel.
    fn closed(&mut self) -> impl Future<Output = ()> + Send;
}

impl Outlet for Session {
    async fn write(&mut self, piece: Bytes) -> bool {
        self.downstream_session.write_response_body(piece, false).await.is_ok()
    }

    async fn closed(&mut self) {
        client_left(self).await;
    }
}

/// An HTTP/1 connection in the middle of a chunked answer, borrowed from its session so that it can move to a task.
pub struct Chunked {
    stream: Stream,
    patience: Duration,
    has_stray_bytes: bool,
}

impl Chunked {
    pub fn borrow(session: &Session) -> Option<Self> {
        let patience = session.get_write_timeout()?;
        Some(Self { stream: Tap::swap(session, Box::new(Cursor::new(Vec::new())))?, patience, has_stray_bytes: false })
    }

    pub fn give_back(self, session: &mut Session) {
        Tap::swap(session, self.stream);
        if self.has_stray_bytes {
            session.set_keepalive(None);
        }
    }

    async fn write_chunk(stream: &mut Stream, piece: Bytes) -> io::Result<()> {
        // In one piece, as the kernel has a shorter path for that than for a list.
        let mut chunk = Vec::with_capacity(piece.len() + 20);
        write!(chunk, "{:x}\r\n", piece.len())?;
        chunk.extend_from_slice(&piece);
        chunk.extend_from_slice(b"\r\n");
        drop(piece);
        stream.write_all(&chunk).await?;
        stream.flush().await
    }
}

impl Outlet for Chunked {
    async fn write(&mut self, piece: Bytes) -> bool {
        matches!(within(self.patience, pin!(Self::write_chunk(&mut self.stream, piece))).await, Some(Ok(())))
    }

    async fn closed(&mut self) {
        while self.stream.read_u8().await.is_ok() {
            self.has_stray_bytes = true;
        }
    }
}
