//! Runs a chunked HTTP/1 answer as a task of its own, on a connection that its session lends.
//!
//! In the request's task, each token would wake a dozen of Pingora's nested futures, whose memory has long left the
//! processor's cache.

use std::io::{self, Cursor};
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use pingora_proxy::Session;
use smallvec::SmallVec;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, DownstreamStream};
use super::deadline::within;
use crate::pipeline::{BodySink, Pumped, ResponsePump, Stop};

struct LentConnection {
    connection: Connection,
    timeout: Duration,
}

/// The session must have written its head.
pub async fn run(session: &mut Session, mut pump: Box<ResponsePump>, timeout: Duration) -> Result<Pumped, Stop> {
    let connection = swap(session, Connection::new(Box::new(Cursor::new(Vec::new())), 0));
    let mut lent = LentConnection { connection, timeout };
    let task = tokio::spawn(async move { (pump.run(&mut lent).await, pump, lent) });
    let (outcome, pump, lent) = AbortOnDropHandle::new(task).await.map_err(|_| Stop::ClientLeft)?;
    swap(session, lent.connection);
    Ok((pump, outcome))
}

fn swap(session: &Session, connection: Connection) -> Connection {
    let stream = DownstreamStream::of(session).expect("every HTTP/1 connection is wrapped");
    std::mem::replace(&mut stream.0.lock(), connection)
}

impl LentConnection {
    async fn write_chunk(&mut self, data: Bytes) -> io::Result<()> {
        let stream = &mut self.connection.stream;
        // A token is framed on the stack, and nearly always written at once.
        let unwritten = std::future::poll_fn(|context| {
            let chunk = framed(&data);
            let attempt = if stream.buffer().is_empty() {
                Pin::new(stream.get_mut()).poll_write(context, &chunk)
            } else {
                Pin::new(&mut *stream).poll_write(context, &chunk)
            };
            let written = match attempt {
                Poll::Ready(written) => written?,
                Poll::Pending => 0,
            };
            Poll::Ready(io::Result::Ok(chunk[written..].to_vec()))
        });
        let unwritten = unwritten.await?;
        drop(data);
        stream.write_all(&unwritten).await?;
        stream.flush().await
    }
}

/// The kernel has a shorter path for one slice than for a list.
fn framed(data: &[u8]) -> SmallVec<[u8; 1024]> {
    let mut chunk = SmallVec::with_capacity(data.len() + 20);
    let digits = (0..=data.len().max(1).ilog(16)).rev();
    chunk.extend(digits.map(|place| b"0123456789abcdef"[data.len() >> (4 * place) & 0xf]));
    for part in [b"\r\n", data, b"\r\n"] {
        chunk.extend_from_slice(part);
    }
    chunk
}

impl BodySink for LentConnection {
    async fn write(&mut self, chunk: Bytes) -> Result<(), Stop> {
        within(self.timeout, pin!(self.write_chunk(chunk))).await.and_then(Result::ok).ok_or(Stop::ClientLeft)
    }

    async fn closed(&mut self) {
        std::future::poll_fn(|context| self.connection.poll_closed(context)).await;
    }
}
