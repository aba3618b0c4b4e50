//! A client on hyper, which shares no HTTP code with the gateway's HTTP/1 side. Each request has its own connection.

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::within;

pub struct Request {
    address: String,
    inner: http::Request<Full<Bytes>>,
}

/// A whole answer.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The transfer broke before its end.
    pub is_cut: bool,
}

/// An answer in progress. Dropping it hangs up.
pub struct Stream {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
    unread: Vec<u8>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Request {
    pub fn new(address: &str, method: &str, path: &str) -> Self {
        let inner = http::Request::builder().method(method).uri(path).body(Full::default()).unwrap();
        Self { address: address.into(), inner }.header("host", address)
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.inner.headers_mut().insert(name.parse::<http::HeaderName>().unwrap(), value.to_string().parse().unwrap());
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", format!("Bearer {key}"))
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        *self.inner.body_mut() = Full::new(body.into());
        self.header("content-type", "application/json")
    }

    pub fn http2(mut self) -> Self {
        *self.inner.version_mut() = http::Version::HTTP_2;
        *self.inner.uri_mut() = format!("http://{}{}", self.address, self.inner.uri()).parse().unwrap();
        self.inner.headers_mut().remove("host");
        self
    }

    pub async fn send(self) -> Reply {
        self.stream().await.rest().await
    }

    /// Sends in the background. Aborting the task hangs up.
    pub fn spawn(self) -> JoinHandle<Reply> {
        tokio::spawn(self.send())
    }

    /// Returns with the answer's head.
    pub async fn stream(self) -> Stream {
        let socket = TcpStream::connect(&self.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        self.stream_over(socket).await
    }

    pub async fn stream_over(self, socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Stream {
        let socket = TokioIo::new(socket);
        let (response, _connection);
        if self.inner.version() == http::Version::HTTP_2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
            _connection = AbortOnDropHandle::new(tokio::spawn(connection));
            response = within("an answer's head", sender.send_request(self.inner)).await;
        } else {
            let (mut sender, connection) = http1::handshake(socket).await.unwrap();
            _connection = AbortOnDropHandle::new(tokio::spawn(connection));
            response = within("an answer's head", sender.send_request(self.inner)).await;
        }
        let (head, body) = response.expect("an answer").into_parts();
        Stream { status: head.status.as_u16(), headers: head.headers, body, unread: Vec::new(), _connection }
    }
}

impl Stream {
    /// The next event's data.
    pub async fn event(&mut self) -> String {
        loop {
            if let Some(end) = memchr::memmem::find(&self.unread, b"\n\n") {
                return data(self.unread.drain(..end + 2).as_slice()).concat();
            }
            assert!(self.read().await.expect("an unbroken stream"), "the stream has ended");
        }
    }

    /// Reads to the end. The body is what `event` has not taken.
    pub async fn rest(mut self) -> Reply {
        let is_cut = loop {
            match self.read().await {
                Ok(true) => {}
                ended => break ended.is_err(),
            }
        };
        Reply { status: self.status, headers: self.headers, body: self.unread.into(), is_cut }
    }

    /// Says whether there may be more.
    async fn read(&mut self) -> hyper::Result<bool> {
        let frame = within("more of an answer", self.body.frame()).await.transpose()?;
        Ok(frame.inspect(|frame| self.unread.extend_from_slice(frame.data_ref().map_or(&[], |data| data))).is_some())
    }
}

impl Reply {
    /// Asserts a whole answer with status 200.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status == 200 && !self.is_cut, "expected a whole answer, but got {self:?}");
        self
    }

    /// Asserts an error in OpenAI's shape, with this status and with `words` in its message.
    #[track_caller]
    pub fn refused(self, status: u16, words: &str) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        let error = &self.json()["error"];
        assert!(error["message"].as_str().is_some_and(|message| message.contains(words)), "no `{words}` in {self:?}");
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The URL of the fake engine that answered.
    #[track_caller]
    pub fn engine(&self) -> String {
        self.header("x-engine").unwrap_or_else(|| panic!("no engine answered: {self:?}")).into()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Each event's data.
    pub fn events(&self) -> Vec<String> {
        data(&self.body)
    }
}

fn data(events: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(events).lines().filter_map(|line| Some(line.strip_prefix("data:")?.trim().into())).collect()
}
