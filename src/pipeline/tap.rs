//! Our own way to an HTTP/1 connection under Pingora: to read a sized body straight into its final place, and to lend
//! the connection to a stream.
//!
//! Through Pingora a body would be copied twice, by way of a 64 KiB buffer that stays allocated until the answer ends
//! and would be most of what an open stream costs.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::BufMut;
use http::header::CONTENT_LENGTH;
use parking_lot::Mutex;
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl, Stream, TimingDigest,
    UniqueID, UniqueIDType,
};
use pingora_proxy::Session;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter, ReadBuf};

use crate::upstream::TURN_BYTES;

const WRITE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Tap(Mutex<Tapped>);

#[derive(Debug)]
struct Tapped {
    /// The buffer joins a head to a short body. A stream's tokens go around it.
    stream: BufWriter<Stream>,
    /// Bytes that Pingora has read since it last wrote, which is to say of the current request.
    read: usize,
    /// The rest of a body that Pingora does not know of.
    hidden: usize,
}

impl Tap {
    pub fn wrap(stream: Stream) -> Stream {
        Box::new(Self(Mutex::new(Tapped { stream: BufWriter::with_capacity(WRITE_BYTES, stream), read: 0, hidden: 0 })))
    }

    /// Makes Pingora take what came in with the head for the whole body, and says how much is left for `read_hidden`.
    /// It must come before anything else touches the body.
    pub fn hide_unread(session: &mut Session, size: usize) -> usize {
        let Some((tap, http1)) = Self::of(session).zip(session.as_http1()) else { return 0 };
        let (read, head) = (tap.0.lock().read, http1.get_headers_raw_bytes().len());
        // Pingora escapes a sloppy request line, after which its head is longer than what was sent.
        let arrived = read.checked_sub(head).filter(|_| !session.req_header().raw_path().contains(&b'%'));
        let Some(arrived) = arrived.filter(|arrived| *arrived < size) else { return 0 };
        tap.0.lock().hidden = size - arrived;
        let mut tell = |length: usize| {
            session.req_header_mut().insert_header(CONTENT_LENGTH, length).expect("a number");
            // The first call fixes the length that Pingora expects.
            session.is_body_done();
        };
        tell(arrived);
        tell(size);
        size - arrived
    }

    /// Appends more of the hidden part to `body`, and says how much. Nothing means that the client has left.
    ///
    /// With room for a byte too many, the last read is a short one, which spares a system call to find the socket empty.
    pub async fn read_hidden(session: &mut Session, body: &mut Vec<u8>) -> usize {
        let Some(tap) = Self::of(session) else { return 0 };
        let hidden @ 1.. = tap.0.lock().hidden else { return 0 };
        let most = TURN_BYTES.min(hidden + 1);
        let count = std::future::poll_fn(|context| tap.0.lock().poll_hidden(context, (&mut *body).limit(most)));
        let count = count.await.unwrap_or(0);
        if count == TURN_BYTES {
            tokio::task::yield_now().await;
        }
        if count > hidden {
            // As with any byte after a body, closing after this answer tells the client to send the rest again.
            body.pop();
            session.set_keepalive(None);
        }
        count.min(hidden)
    }

    /// Puts `stream` in the place of the connection, which must be flushed, and gives that. HTTP/2 has none to give.
    pub fn swap(session: &Session, stream: Stream) -> Option<Stream> {
        Some(std::mem::replace(Self::of(session)?.0.lock().stream.get_mut(), stream))
    }

    fn of(session: &Session) -> Option<&Self> {
        session.stream()?.as_ref().as_any().downcast_ref()
    }

    fn stream(self: Pin<&mut Self>) -> Pin<&mut BufWriter<Stream>> {
        Pin::new(&mut self.get_mut().0.get_mut().stream)
    }
}

impl Tapped {
    fn poll_hidden(&mut self, context: &mut Context, mut into: impl BufMut) -> Poll<io::Result<usize>> {
        let count = ready!(pin!(self.stream.read_buf(&mut into)).poll(context))?;
        self.hidden = self.hidden.saturating_sub(count);
        Poll::Ready(Ok(count))
    }
}

impl AsyncRead for Tap {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let tapped = self.get_mut().0.get_mut();
        // What is left of a refused body must not be taken for the next request.
        while let hidden @ 1.. = tapped.hidden
            && ready!(tapped.poll_hidden(context, Vec::with_capacity(16 * 1024).limit(hidden)))? > 0
        {}
        let before = buffer.filled().len();
        ready!(Pin::new(&mut tapped.stream).poll_read(context, buffer))?;
        tapped.read += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.get_mut().read = 0;
        self.stream().poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}

#[async_trait]
impl Shutdown for Tap {
    async fn shutdown(&mut self) {
        _ = self.0.get_mut().stream.shutdown().await;
    }
}

impl UniqueID for Tap {
    fn id(&self) -> UniqueIDType {
        self.0.lock().stream.get_ref().id()
    }
}

impl GetSocketDigest for Tap {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        self.0.lock().stream.get_ref().get_socket_digest()
    }
}

impl GetTimingDigest for Tap {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for Tap {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl Ssl for Tap {}
impl Peek for Tap {}
