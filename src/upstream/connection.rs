//! Bytes to and from one open socket.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};

use bytes::BytesMut;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::dial::Socket;

pub const MAX_HEAD: usize = 64 * 1024;
pub const READ_BYTES: usize = 2048;
/// After moving this much at once, a task lets other clients' tokens through.
pub const TURN_BYTES: usize = 512 << 10;

thread_local! {
    /// Each thread reads tokens into one buffer, which is free again once they are passed on. A buffer for each stream, or
    /// a new one, would have left the processor's cache by the next token.
    static SPARE: RefCell<BytesMut> = RefCell::default();
}

pub struct Connection {
    pub stream: Socket,
    pub buffer: BytesMut,
    pub address: SocketAddr,
}

impl Connection {
    /// Whether the worker has neither closed nor written since the last reply. The runtime knows without a system call.
    pub fn is_quiet(&mut self) -> bool {
        let context = &mut Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(context, &mut ReadBuf::new(&mut [0])).is_pending()
    }

    /// Writes the request and waits for the reply's first bytes. False if they came before it was all written, as
    /// when a worker refuses a body by its length. `is_sent` is set once the whole request is written.
    pub async fn exchange(&mut self, request: &[&[u8]], is_sent: Option<&AtomicBool>) -> io::Result<bool> {
        let mut slices: SmallVec<[IoSlice; 10]> = request.iter().map(|part| IoSlice::new(part)).collect();
        let mut unsent = &mut slices[..];
        let mut sent_whole = None;
        std::future::poll_fn(|context| {
            while sent_whole.is_none() {
                let stream = Pin::new(&mut self.stream);
                let progress = match unsent {
                    [] => stream.poll_flush(context).map_ok(|()| None),
                    [whole] => stream.poll_write(context, whole).map_ok(Some),
                    _ => stream.poll_write_vectored(context, unsent).map_ok(Some),
                };
                match progress {
                    Poll::Ready(Ok(Some(count))) => {
                        IoSlice::advance_slices(&mut unsent, count);
                        if count > TURN_BYTES && !unsent.is_empty() {
                            ready!(pin!(tokio::task::yield_now()).poll(context));
                        }
                    }
                    Poll::Ready(end) => {
                        sent_whole = Some(end.is_ok());
                        if let Some(is_sent) = is_sent {
                            is_sent.store(end.is_ok(), Ordering::Relaxed);
                        }
                    }
                    Poll::Pending => break,
                }
            }
            loop {
                ready!(pin!(self.fill(READ_BYTES)).poll(context))?;
                if sent_whole.is_some() || !is_only_informational(&self.buffer) {
                    return Poll::Ready(io::Result::Ok(()));
                }
            }
        })
        .await?;
        Ok(sent_whole == Some(true))
    }

    /// An empty buffer would still keep its memory from being used again.
    pub fn release_buffer(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }

    /// Reads more into the buffer, which gets room for `wanted` bytes. The end of the stream is an error.
    pub async fn fill(&mut self, wanted: usize) -> io::Result<()> {
        let read = std::future::poll_fn(|context| {
            self.release_buffer();
            if !self.buffer.is_empty() || wanted > READ_BYTES {
                self.buffer.reserve(wanted);
                let read = pin!(self.stream.read_buf(&mut self.buffer)).poll(context);
                self.release_buffer();
                return read;
            }
            SPARE.with_borrow_mut(|spare| {
                if !spare.try_reclaim(READ_BYTES) {
                    *spare = BytesMut::with_capacity(READ_BYTES);
                }
                let read = pin!(self.stream.read_buf(spare)).poll(context);
                if !spare.is_empty() {
                    self.buffer = spare.split();
                }
                read
            })
        });
        match read.await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed before the answer was complete")),
            _ => Ok(()),
        }
    }
}

/// Whether these bytes hold no more than 1xx heads, after which the worker still waits for the rest of the request.
fn is_only_informational(received: &[u8]) -> bool {
    const STATUS_AT: usize = "HTTP/1.1 ".len();
    let later_heads = memchr::memmem::find_iter(received, b"\r\n\r\n").map(|end| end + 4);
    let mut statuses = std::iter::once(0).chain(later_heads).filter_map(|head| received.get(head + STATUS_AT));
    received.len() <= MAX_HEAD && statuses.all(|digit| *digit == b'1')
}
