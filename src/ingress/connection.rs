//! Our own way to an HTTP/1 connection under Pingora: to read a sized body straight into its final place, and to
//! notice that the client has left.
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
/// Bytes after a body are discarded up to this many, which is enough for a pipelined request.
const MAX_STRAY_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct DownstreamStream(pub Mutex<Connection>);

#[derive(Debug)]
pub struct Connection {
    /// The buffer joins a head to a short body or a first token. A stream's other tokens go around it.
    pub stream: BufWriter<Stream>,
    /// While this is set, Pingora's flushes do nothing.
    is_corked: bool,
    /// Bytes that Pingora has read since it last wrote, which is to say of the current request.
    read: usize,
    /// The rest of a body that Pingora does not know of.
    hidden: usize,
    /// Bytes that came after a body, such as a stray line end or a pipelined request. After any, the connection closes
    /// with this answer, which tells the client to send the rest again.
    stray: usize,
}

impl DownstreamStream {
    pub fn wrap(stream: Stream) -> Stream {
        Box::new(Self(Mutex::new(Connection::new(stream, WRITE_BYTES))))
    }

    /// Makes Pingora take what came in with the head for the whole body, and says how much is left for `read_hidden`.
    /// It must come before anything else touches the body.
    pub fn hide_unread(session: &mut Session, size: usize) -> usize {
        let Some((stream, http1)) = Self::of(session).zip(session.as_http1()) else { return 0 };
        let (read, head) = (stream.0.lock().read, http1.get_headers_raw_bytes().len());
        // Pingora escapes a sloppy request line, after which its head is longer than what was sent.
        let arrived = read.checked_sub(head).filter(|_| !session.req_header().raw_path().contains(&b'%'));
        let Some(arrived) = arrived.filter(|arrived| *arrived < size) else { return 0 };
        stream.0.lock().hidden = size - arrived;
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
        let Some(stream) = Self::of(session) else { return 0 };
        let hidden @ 1.. = stream.0.lock().hidden else { return 0 };
        let most = TURN_BYTES.min(hidden + 1);
        let count = std::future::poll_fn(|context| stream.0.lock().poll_hidden(context, (&mut *body).limit(most)));
        let count = count.await.unwrap_or(0);
        if count == TURN_BYTES {
            tokio::task::yield_now().await;
        }
        if count > hidden {
            body.pop();
            stream.0.lock().stray += 1;
        }
        count.min(hidden)
    }

    /// Ends when the client goes away. The body must have been read.
    pub async fn closed(session: &mut Session) {
        let stream = Self::of(session).expect("every HTTP/1 connection is wrapped");
        std::future::poll_fn(|context| stream.0.lock().poll_closed(context)).await;
    }

    /// Pingora flushes after a chunked answer's head, each chunk and the end. Corked, they can share a packet.
    pub fn set_corked(session: &Session, is_corked: bool) {
        if let Some(stream) = Self::of(session) {
            stream.0.lock().is_corked = is_corked;
        }
    }

    pub async fn flush(session: &mut Session) -> io::Result<()> {
        let Some(stream) = Self::of(session) else { return Ok(()) };
        std::future::poll_fn(|context| Pin::new(&mut stream.0.lock().stream).poll_flush(context)).await
    }

    pub fn has_stray_bytes(session: &Session) -> bool {
        Self::of(session).is_some_and(|stream| stream.0.lock().stray > 0)
    }

    pub fn of(session: &Session) -> Option<&Self> {
        session.stream()?.as_ref().as_any().downcast_ref()
    }

    fn stream(self: Pin<&mut Self>) -> Pin<&mut BufWriter<Stream>> {
        Pin::new(&mut self.get_mut().0.get_mut().stream)
    }
}

impl Connection {
    pub fn new(stream: Stream, write_bytes: usize) -> Self {
        Self { stream: BufWriter::with_capacity(write_bytes, stream), is_corked: false, read: 0, hidden: 0, stray: 0 }
    }

    /// Is ready once the client has closed, or has sent too much after its body.
    pub fn poll_closed(&mut self, context: &mut Context) -> Poll<()> {
        // This is polled when there is nothing to write, so a head has waited in vain for its first chunk.
        if !self.stream.buffer().is_empty() && ready!(Pin::new(&mut self.stream).poll_flush(context)).is_err() {
            return Poll::Ready(());
        }
        while self.stray <= MAX_STRAY_BYTES {
            // This is polled with every token, so it touches no more memory than a byte until one has come.
            let discarded = if self.stray == 0 { &mut [0][..] } else { &mut vec![0; 64 * 1024] };
            let mut discarded = ReadBuf::new(discarded);
            match ready!(Pin::new(self.stream.get_mut()).poll_read(context, &mut discarded)) {
                Ok(()) if !discarded.filled().is_empty() => self.stray += discarded.filled().len(),
                _ => break,
            }
        }
        Poll::Ready(())
    }

    fn poll_hidden(&mut self, context: &mut Context, mut into: impl BufMut) -> Poll<io::Result<usize>> {
        let count = ready!(pin!(self.stream.read_buf(&mut into)).poll(context))?;
        self.hidden = self.hidden.saturating_sub(count);
        Poll::Ready(Ok(count))
    }
}

impl AsyncRead for DownstreamStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let connection = self.get_mut().0.get_mut();
        if connection.stray > 0 {
            return Poll::Ready(Ok(()));
        }
        // What is left of a refused body must not be taken for the next request.
        while let hidden @ 1.. = connection.hidden
            && ready!(connection.poll_hidden(context, Vec::with_capacity(16 * 1024).limit(hidden)))? > 0
        {}
        let before = buffer.filled().len();
        ready!(Pin::new(&mut connection.stream).poll_read(context, buffer))?;
        connection.read += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for DownstreamStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.get_mut().read = 0;
        self.stream().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.0.get_mut().is_corked { Poll::Ready(Ok(())) } else { self.stream().poll_flush(context) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}

#[async_trait]
impl Shutdown for DownstreamStream {
    async fn shutdown(&mut self) {
        _ = self.0.get_mut().stream.shutdown().await;
    }
}

impl UniqueID for DownstreamStream {
    fn id(&self) -> UniqueIDType {
        self.0.lock().stream.get_ref().id()
    }
}

impl GetSocketDigest for DownstreamStream {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        self.0.lock().stream.get_ref().get_socket_digest()
    }
}

impl GetTimingDigest for DownstreamStream {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for DownstreamStream {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl Ssl for DownstreamStream {}
impl Peek for DownstreamStream {}
