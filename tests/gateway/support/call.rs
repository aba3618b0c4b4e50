//! One connection to a fake engine: the request on it, and full control of the bytes that go back.

use std::fmt::Display;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::within;

/// A request as an engine got it.
#[derive(Clone, Debug, Default)]
pub struct Received {
    pub method: String,
    /// With its query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Null if the body is not JSON.
    pub json: Value,
    /// The rank that this engine reads from it.
    pub rank: Option<i64>,
    /// How many requests its connection carried before.
    pub earlier: usize,
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// A request of over `limit` bytes is refused, and its body is never read.
    pub(super) async fn read(socket: &mut TcpStream, limit: usize) -> Option<Self> {
        let (mut buffer, mut request) = (BytesMut::with_capacity(4096), Self::default());
        let head_length = loop {
            socket.read_buf(&mut buffer).await.ok().filter(|count| *count > 0)?;
            let mut headers = [httparse::EMPTY_HEADER; 300];
            let mut head = httparse::Request::new(&mut headers);
            if let httparse::Status::Complete(length) = head.parse(&buffer).ok()? {
                (request.method, request.path) = (head.method?.into(), head.path?.into());
                for header in head.headers {
                    request.headers.append(header.name.parse::<HeaderName>().ok()?, header.value.try_into().ok()?);
                }
                break length;
            }
        };
        // A chunked body is drained and never answered.
        if request.headers.contains_key("transfer-encoding") {
            return tokio::io::copy(socket, &mut tokio::io::sink()).await.ok().and(None);
        }
        let length = head_length + request.header("content-length").map_or(0, |length| length.parse().unwrap());
        if length > limit {
            _ = socket.write_all(b"HTTP/1.1 413 \r\ncontent-length: 0\r\n\r\n").await;
            return std::future::pending().await;
        }
        while buffer.len() < length {
            socket.read_buf(&mut buffer).await.ok().filter(|count| *count > 0)?;
        }
        // A body longer than was declared fails the request.
        (buffer.len() == length).then_some(())?;
        request.body = buffer.freeze().slice(head_length..);
        request.json = serde_json::from_slice(&request.body).unwrap_or_default();
        Some(request)
    }
}

/// A request that awaits its answer. Dropping it closes the connection. Writes to a peer that has left do nothing.
pub struct Call {
    pub request: Arc<Received>,
    pub socket: TcpStream,
    /// Lines for the head of any answer.
    pub(super) headers: String,
}

impl Call {
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        _ = self.socket.write_all(bytes.as_ref()).await;
    }

    pub async fn reply(&mut self, status: u16, content_type: &str, body: &str) {
        let head = self.head(status, content_type, &format!("content-length: {}", body.len()));
        self.write(head + body).await;
    }

    /// The head of an event stream.
    pub async fn begin(&mut self) {
        self.write(self.head(200, "text/event-stream; charset=utf-8", "transfer-encoding: chunked")).await;
    }

    pub async fn chunk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.write([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()).await;
    }

    pub async fn event(&mut self, data: impl Display) {
        self.chunk(format!("data: {data}\n\n")).await;
    }

    /// `[DONE]` and the closing chunk.
    pub async fn finish(&mut self) {
        self.event("[DONE]").await;
        self.chunk("").await;
    }

    pub fn reset(self) {
        _ = self.socket.set_zero_linger();
    }

    /// Waits until the gateway hangs up.
    pub async fn closed(&self) {
        within("the gateway to close a leg", hung_up(&self.socket)).await;
    }

    fn head(&self, status: u16, content_type: &str, framing: &str) -> String {
        format!("HTTP/1.1 {status} \r\ncontent-type: {content_type}\r\n{}{framing}\r\n\r\n", self.headers)
    }
}

pub(super) async fn hung_up(socket: &TcpStream) {
    _ = socket.peek(&mut [0]).await;
}
