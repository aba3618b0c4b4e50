//! A server that answers as a function says, for what the fake engines cannot be: slow to probe, or no engine at all.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

pub const NEVER: Duration = Duration::from_secs(3600);

pub struct Response {
    status: u16,
    body: String,
    delay: Duration,
}

pub fn respond(status: u16, body: impl ToString) -> Response {
    Response { status, body: body.to_string(), delay: Duration::ZERO }
}

impl Response {
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

/// A compatible server's answer to a request such as `GET /health`.
pub fn compatible(request: &str) -> Response {
    match request {
        "GET /v1/models" => respond(200, json!({"data": [{"id": MODEL}]})),
        "GET /health" => respond(200, ""),
        _ if request.starts_with("POST") => respond(200, json!({"choices": []})),
        _ => respond(404, "{}"),
    }
}

type Responder = Box<dyn Fn(&str) -> Response + Send>;

pub struct Stub {
    pub url: String,
    pub address: SocketAddr,
    state: Arc<Mutex<StubState>>,
    _task: AbortOnDropHandle<()>,
}

struct StubState {
    responder: Responder,
    requests: Vec<String>,
    is_accepting: bool,
}

impl Stub {
    /// `responder` gets each request's method and path. Every connection serves one request.
    pub fn start(responder: impl Fn(&str) -> Response + Send + 'static) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(16).unwrap();
        let address = listener.local_addr().unwrap();
        let state = StubState { responder: Box::new(responder), requests: Vec::new(), is_accepting: true };
        let state = Arc::new(Mutex::new(state));
        let task = AbortOnDropHandle::new(tokio::spawn(accept(listener, state.clone())));
        Self { url: format!("http://{address}"), address, state, _task: task }
    }

    pub fn entry(&self) -> String {
        format!("{{ url = '{}' }}", self.url)
    }

    pub fn set(&self, responder: impl Fn(&str) -> Response + Send + 'static) {
        self.state.lock().responder = Box::new(responder);
    }

    /// How many requests so far start with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.state.lock().requests.iter().filter(|request| request.starts_with(prefix)).count()
    }

    /// Waits for `more` further requests that start with `prefix`.
    pub async fn gets(&self, more: usize, prefix: &str) {
        let enough = self.count(prefix) + more;
        eventually(&format!("{more} more of `{prefix}` have come"), async || self.count(prefix) >= enough).await;
    }

    /// Goes silent as a host does that drops off the network, for as long as the result is kept. Once the backlog is
    /// full, the system ignores further connections.
    pub async fn vanish(&self) -> Vec<TcpStream> {
        self.set(|_| respond(200, "").after(NEVER));
        self.state.lock().is_accepting = false;
        let mut backlog = Vec::new();
        while let Ok(socket) = tokio::time::timeout(Duration::from_millis(300), TcpStream::connect(self.address)).await
        {
            backlog.push(socket.unwrap());
        }
        backlog
    }
}

async fn accept(listener: TcpListener, state: Arc<Mutex<StubState>>) {
    let mut connections = JoinSet::new();
    while state.lock().is_accepting {
        connections.spawn(serve(listener.accept().await.unwrap().0, state.clone()));
    }
    std::future::pending().await
}

async fn serve(socket: TcpStream, state: Arc<Mutex<StubState>>) -> Option<()> {
    let mut socket = BufReader::new(socket);
    let mut head = String::new();
    while socket.read_line(&mut head).await.ok()? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    socket.read_exact(&mut vec![0; length.unwrap_or(0)]).await.ok()?;
    let request = head.split_once(" HTTP/")?.0;
    state.lock().requests.push(request.into());
    let Response { status, body, delay } = (state.lock().responder)(request);
    tokio::time::sleep(delay).await;
    let headers = format!("content-type: application/json\r\nconnection: close\r\ncontent-length: {}", body.len());
    socket.write_all(format!("HTTP/1.1 {status} \r\n{headers}\r\n\r\n{body}").as_bytes()).await.ok()
}
