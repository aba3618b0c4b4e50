//! Opening a connection to one address.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pingora::connectors::TransportConnector;
use pingora::protocols::Stream;
use pingora::protocols::l4::ext::{TcpKeepalive, set_tcp_keepalive};
use pingora::protocols::tls::CaType;
use pingora::upstreams::peer::HttpPeer;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::error::{Error, TIMED_OUT};
use crate::config::WorkerUrl;

/// A node that drops off sends no reset. With these the kernel gives up on it after half a minute.
const KEEPALIVE: TcpKeepalive = TcpKeepalive {
    idle: Duration::from_secs(10),
    interval: Duration::from_secs(5),
    count: 4,
    #[cfg(target_os = "linux")]
    user_timeout: Duration::from_secs(30),
};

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
        peer.options.tcp_keepalive = Some(KEEPALIVE);
        peer
    }

    pub(super) async fn dial(&self, url: &WorkerUrl, address: SocketAddr, timeout: Duration) -> Result<Socket, Error> {
        let opening = async {
            if url.is_tls() {
                static TRANSPORT: LazyLock<TransportConnector> = LazyLock::new(|| TransportConnector::new(None));
                let stream = TRANSPORT.new_stream(&self.peer(url, address)).await;
                return stream.map(Either::Right).map_err(|error| match Error::of_pingora(&error) {
                    Error::Transfer(_) => Error::Connect(error.etype().as_str()),
                    known => known,
                });
            }
            let stream = TcpStream::connect(address).await.map_err(|error| Error::of_connect(&error))?;
            stream.set_nodelay(true).map_err(|error| Error::of_connect(&error))?;
            set_tcp_keepalive(&stream, &KEEPALIVE).map_err(|_| Error::Connect("keepalive could not be set"))?;
            Ok(Either::Left(stream))
        };
        tokio::time::timeout(timeout, opening).await.unwrap_or(Err(Error::Connect(TIMED_OUT)))
    }
}
