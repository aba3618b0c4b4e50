//! One worker's addresses and connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use parking_lot::Mutex;
use pingora::upstreams::peer::HttpPeer;
use tokio::sync::Notify;

use super::connection::Connection;
use super::dial::Dialer;
use super::error::{Error, REFUSED};
use super::idle::{IdleConnections, KEEP_IDLE};
use super::reply::Reply;
use crate::clock::{self, Seconds};
use crate::config::WorkerUrl;

/// A kept connection that the worker had already closed fails within a round trip, once the request is written.
const STALE_WITHIN: Seconds = 0.25;
/// A slow link's pace, to allow for the time that writing takes.
const BYTES_PER_SECOND: f64 = 1e6;
const KEEP_ADDRESSES: Seconds = 5.0;
/// How long a known address waits to be confirmed before it is used as it is.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Endpoint {
    pub url: WorkerUrl,
    /// The URL as text, for records that outlive the worker.
    pub name: Arc<str>,
    /// Signalled when a connection fails, so that the health check need not wait its turn.
    pub suspect: Notify,
    /// Whether the URL's path stands in for `/v1`, as `/v1beta/openai` does. The worker's check finds that out.
    pub replaces_v1: AtomicBool,
    /// The one that last worked comes first.
    addresses: Mutex<(Vec<SocketAddr>, Seconds)>,
    idle: Arc<IdleConnections>,
}

impl Endpoint {
    pub fn new(url: WorkerUrl) -> Arc<Self> {
        let name = url.as_str().into();
        Arc::new(Self {
            url,
            name,
            suspect: Notify::new(),
            replaces_v1: false.into(),
            addresses: Mutex::default(),
            idle: Arc::default(),
        })
    }

    /// A route's path at this worker, in two parts.
    pub fn path<'a>(&'a self, route: &'a str) -> [&'a str; 2] {
        if self.replaces_v1.load(Ordering::Relaxed) && route.starts_with("/v1/") {
            return [self.url.prefix(), &route["/v1".len()..]];
        }
        [self.url.prefix(), route]
    }

    /// A request's first line and `Host`, to which the caller adds headers and the blank line.
    pub fn head(&self, method: &str, path: &str) -> Vec<u8> {
        let mut head = Vec::with_capacity(512);
        let [prefix, path] = self.path(path);
        for part in [method, " ", prefix, path, " HTTP/1.1\r\nhost: ", self.url.authority(), "\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        head
    }

    /// Sends the parts of a whole request and reads the reply's head.
    pub fn send(self: &Arc<Self>, dialer: &Dialer, request: &[&[u8]]) -> impl Future<Output = Result<Reply, Error>> {
        self.send_noting(dialer, request, None)
    }

    /// Does what `send` does, and sets `is_sent` once the whole request is written.
    pub async fn send_noting(
        self: &Arc<Self>,
        dialer: &Dialer,
        request: &[&[u8]],
        is_sent: Option<&AtomicBool>,
    ) -> Result<Reply, Error> {
        let mut broken = None;
        if let Some(mut connection) = self.idle.take() {
            let sent = clock::now();
            match connection.exchange(request, is_sent).await {
                Ok(sent_whole) => return Ok(Reply::read(connection, sent_whole.then(|| self.idle.clone())).await?),
                Err(error) if was_stale(request, clock::now() - sent) => broken = Some(error),
                Err(error) => return Err(error.into()),
            }
        }
        let mut connection = match Box::pin(self.connect(dialer)).await {
            Ok(connection) => connection,
            Err(error) if error.is_local() => return Err(error),
            Err(error) => {
                self.suspect.notify_one();
                // A worker that has gone since the first try may have read the request, and died of it.
                return Err(broken.map_or(error, Error::Transfer));
            }
        };
        let sent_whole = connection.exchange(request, is_sent).await?;
        Ok(Reply::read(connection, sent_whole.then(|| self.idle.clone())).await?)
    }

    /// Closes connections that have lain idle, and those to an address that the host's name has left.
    pub async fn close_stale(self: &Arc<Self>) {
        if self.idle.is_empty() {
            return;
        }
        self.idle.prune(&self.resolve().await.unwrap_or_default());
    }

    /// Gives the next request a connection that is no socket, and returns the worker's end of it.
    #[cfg(test)]
    pub fn connect_in_memory(&self) -> tokio::io::DuplexStream {
        let (ours, theirs) = tokio::io::duplex(4096);
        let stream = super::dial::Socket::Right(Box::new(ours));
        self.idle.keep(Connection { stream, buffer: BytesMut::new(), address: ([0; 4], 0).into() });
        theirs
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
        let mut cause = Error::Connect(REFUSED);
        for address in &addresses {
            match dialer.dial(&self.url, *address, dialer.timeout / addresses.len() as u32).await {
                Ok(stream) => {
                    self.addresses.lock().0.sort_by_key(|other| other != address);
                    return Ok(Connection { stream, buffer: BytesMut::new(), address: *address });
                }
                Err(failure) if failure.is_local() => return Err(failure),
                Err(failure) => cause = failure,
            }
        }
        Err(cause)
    }

    /// Never empty. While the resolver fails or stalls, the last known addresses stand.
    async fn resolve(self: &Arc<Self>) -> Result<Vec<SocketAddr>, Error> {
        let (known, since) = self.addresses.lock().clone();
        if !known.is_empty() && clock::now() - since < KEEP_ADDRESSES {
            return Ok(known);
        }
        // Other callers go on with what is known until this lookup ends.
        self.addresses.lock().1 = Seconds::INFINITY;
        let timeout = if known.is_empty() { Duration::MAX } else { LOOKUP_TIMEOUT };
        _ = tokio::time::timeout(timeout, tokio::spawn(self.clone().look_up())).await;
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
}

/// Whether a kept connection failed too soon for the worker to have worked on the request.
fn was_stale(request: &[&[u8]], failed_after: Seconds) -> bool {
    let size: usize = request.iter().map(|part| part.len()).sum();
    failed_after < STALE_WITHIN + size as f64 / BYTES_PER_SECOND
}
