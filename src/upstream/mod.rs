//! HTTP/1.1 to one worker. A request takes one write, and a waiting stream no buffer.

mod connection;
mod dial;
mod framing;
mod reply;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use parking_lot::Mutex;
use pingora::upstreams::peer::HttpPeer;
use tokio::sync::Notify;

pub use connection::TURN_BYTES;
pub use dial::{Authorities, Dialer, REFUSED, connect_failure};
pub use framing::Framing;
pub use reply::{Reply, is_hop_by_hop};

use self::connection::Connection;
use crate::clock::{self, Seconds};
use crate::config::WorkerUrl;

/// The engines close an idle connection after 5 s.
const KEEP_IDLE: Seconds = 4.0;
const KEEP_ADDRESSES: Seconds = 5.0;
/// How long a known address waits to be confirmed before it is used as it is.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub enum Error {
    /// The worker never saw the request.
    Connect(&'static str),
    Transfer(io::Error),
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Connect(cause) => write!(f, "cannot connect: {cause}"),
            Self::Transfer(cause) => write!(f, "the connection broke: {cause}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Transfer(error)
    }
}

/// One worker's addresses and idle connections.
pub struct Endpoint {
    pub url: WorkerUrl,
    /// Signalled when a connection fails, so that the health check need not wait its turn.
    pub suspect: Notify,
    /// The one that last worked comes first.
    addresses: Mutex<(Vec<SocketAddr>, Seconds)>,
    idle: Mutex<Vec<(Connection, Seconds)>>,
}

impl Endpoint {
    pub fn new(url: WorkerUrl) -> Arc<Self> {
        Arc::new(Self { url, suspect: Notify::new(), addresses: Mutex::default(), idle: Mutex::default() })
    }

    /// A request's first line and `Host`, to which the caller adds headers and the blank line.
    pub fn head(&self, method: &str, path: &str) -> Vec<u8> {
        let mut head = Vec::with_capacity(512);
        for part in [method, " ", self.url.prefix(), path, " HTTP/1.1\r\nhost: ", self.url.authority(), "\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        head
    }

    /// Sends the pieces of a whole request and reads the reply's head.
    pub async fn send(self: &Arc<Self>, dialer: &Dialer, request: &[&[u8]]) -> Result<Reply, Error> {
        let idle = self.idle.lock().pop().filter(|(_, since)| clock::now() - since < KEEP_IDLE);
        // A kept connection may have been closed just now. If it gives not one byte, a fresh one is tried.
        if let Some((mut connection, _)) = idle
            && let Ok(sent_whole) = connection.exchange(request).await
        {
            return Ok(Reply::read(connection, sent_whole.then(|| self.clone())).await?);
        }
        let mut connection = Box::pin(self.connect(dialer)).await.inspect_err(|_| self.suspect.notify_one())?;
        let sent_whole = connection.exchange(request).await?;
        Ok(Reply::read(connection, sent_whole.then(|| self.clone())).await?)
    }

    /// Closes connections that have lain idle, and those to an address that the host's name has left.
    pub async fn close_stale(self: &Arc<Self>) {
        if self.idle.lock().is_empty() {
            return;
        }
        let (addresses, now) = (self.resolve().await.unwrap_or_default(), clock::now());
        self.idle.lock().retain(|(kept, since)| now - since < KEEP_IDLE && addresses.contains(&kept.address));
    }

    /// The worker as Pingora's own forwarding wants it.
    pub async fn peer(self: &Arc<Self>, dialer: &Dialer) -> Result<HttpPeer, Error> {
        let mut peer = dialer.peer(&self.url, self.resolve().await?[0]);
        peer.options.idle_timeout = Some(Duration::from_secs_f64(KEEP_IDLE));
        Ok(peer)
    }

    async fn connect(self: &Arc<Self>, dialer: &Dialer) -> Result<Connection, Error> {
        let late = |_| Error::Connect("the name lookup timed out");
        let addresses = tokio::time::timeout(dialer.timeout, self.resolve()).await.map_err(late)??;
        let mut cause = REFUSED;
        for address in &addresses {
            match dialer.dial(&self.url, *address, dialer.timeout / addresses.len() as u32).await {
                Ok(stream) => {
                    self.addresses.lock().0.sort_by_key(|other| other != address);
                    return Ok(Connection { stream, buffer: BytesMut::new(), address: *address });
                }
                Err(failure) => cause = failure,
            }
        }
        Err(Error::Connect(cause))
    }

    /// Never empty. While the resolver fails or stalls, the last known addresses stand.
    async fn resolve(self: &Arc<Self>) -> Result<Vec<SocketAddr>, Error> {
        let (known, since) = self.addresses.lock().clone();
        if !known.is_empty() && clock::now() - since < KEEP_ADDRESSES {
            return Ok(known);
        }
        // Other callers go on with what is known until this lookup ends.
        self.addresses.lock().1 = Seconds::INFINITY;
        let patience = if known.is_empty() { Duration::MAX } else { LOOKUP_PATIENCE };
        _ = tokio::time::timeout(patience, tokio::spawn(self.clone().look_up())).await;
        let addresses = self.addresses.lock().0.clone();
        if addresses.is_empty() { Err(Error::Connect("the host name does not resolve")) } else { Ok(addresses) }
    }

    async fn look_up(self: Arc<Self>) {
        let found = tokio::net::lookup_host((self.url.host().trim_matches(['[', ']']), self.url.port())).await;
        let (known, since) = &mut *self.addresses.lock();
        let mut addresses = found.map_or_else(|_| known.clone(), Vec::from_iter);
        addresses.sort_by_key(|address| Some(address) != known.first());
        (*known, *since) = (addresses, clock::now());
    }

    fn keep(&self, connection: Connection) {
        self.idle.lock().push((Connection { buffer: BytesMut::new(), ..connection }, clock::now()));
    }
}
