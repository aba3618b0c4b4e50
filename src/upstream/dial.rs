//! Opening a connection to one address.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pingora::connectors::TransportConnector;
use pingora::protocols::Stream;
use pingora::protocols::tls::CaType;
use pingora::upstreams::peer::HttpPeer;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use crate::config::WorkerUrl;

pub const REFUSED: &str = "connection refused";
const TIMED_OUT: &str = "timed out";
const NO_ROUTE: &str = "no route to the host";

/// Plain, or TLS by Pingora. Its layers over a plain socket would cost each token several cache misses.
pub type Socket = Either<TcpStream, Stream>;

pub type Authorities = Arc<CaType>;

#[derive(Clone)]
pub struct Dialer {
    /// Whose certificates to trust, if not the system's.
    pub authorities: Option<Authorities>,
    pub timeout: Duration,
}

impl Dialer {
    pub const fn new(timeout: Duration) -> Self {
        Self { authorities: None, timeout }
    }

    pub fn peer(&self, url: &WorkerUrl, address: SocketAddr) -> HttpPeer {
        let mut peer = HttpPeer::new(address, url.is_tls(), url.host().trim_matches(['[', ']']).into());
        peer.options.ca = self.authorities.clone();
        peer
    }

    /// The error is fit for clients: it names no address.
    pub async fn dial(&self, url: &WorkerUrl, address: SocketAddr, patience: Duration) -> Result<Socket, &'static str> {
        let opening = async {
            if url.is_tls() {
                static TRANSPORT: LazyLock<TransportConnector> = LazyLock::new(|| TransportConnector::new(None));
                let stream = TRANSPORT.new_stream(&self.peer(url, address)).await;
                return stream.map(Either::Right).map_err(|error| connect_failure(&error));
            }
            let stream = TcpStream::connect(address).await.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
            stream.map(Either::Left).map_err(|error| match error.kind() {
                ErrorKind::ConnectionRefused => REFUSED,
                ErrorKind::TimedOut => TIMED_OUT,
                ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => NO_ROUTE,
                _ if Errno::from_io_error(&error) == Some(Errno::MFILE) => "the gateway is out of file descriptors",
                _ => "no socket could be opened",
            })
        };
        tokio::time::timeout(patience, opening).await.unwrap_or(Err(TIMED_OUT))
    }
}

/// Pingora's own text holds the address.
pub fn connect_failure(error: &pingora::Error) -> &'static str {
    use pingora::ErrorType::*;
    match error.etype() {
        ConnectRefused => REFUSED,
        ConnectTimedout | TLSHandshakeTimedout => TIMED_OUT,
        ConnectNoRoute => NO_ROUTE,
        InvalidCert | TLSHandshakeFailure | HandshakeError => {
            "the TLS handshake failed, or the certificate is not trusted"
        }
        other => other.as_str(),
    }
}
