//! Listening sockets, and the Pingora services on them.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use pingora::apps::ServerApp;
use pingora::listeners::tls::TlsSettings;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::Service as _;
use pingora::services::listening::Service;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::control::Gateway;

/// Keeps the `inherited` socket if it has the right address. Pingora's own binding would retry a busy port for half a
/// minute and then carry on deaf.
pub fn bind(address: SocketAddr, inherited: Option<TcpListener>) -> Result<TcpListener> {
    let fits = |bound: SocketAddr| bound.ip() == address.ip() && [0, bound.port()].contains(&address.port());
    let inherited = inherited.filter(|socket| socket.local_addr().is_ok_and(fits));
    inherited.map_or_else(|| TcpListener::bind(address), Ok).with_context(|| format!("cannot listen on {address}"))
}

/// The future accepts connections until `closing` turns true.
pub fn service<A: ServerApp + Send + Sync + 'static>(
    app: A,
    socket: &TcpListener,
    tls: Option<TlsSettings>,
    closing: ShutdownWatch,
) -> Result<impl Future<Output = ()> + use<A>> {
    let address = socket.local_addr()?.to_string();
    socket.set_nonblocking(true)?;
    let mut sockets = Fds::new();
    sockets.add(address.clone(), socket.try_clone()?.into_raw_fd());
    // Pingora's HTTP and TLS layers have buffers of their own, as has `DownstreamStream`, so the socket's would only add a copy.
    let listener = ListenerConfig::tcp(&address).l4_buffer(L4BufferSettings::default().read(0).write(0));
    let mut service = Service::new(address, app);
    service.add_listener(tls.into_iter().fold(listener, ListenerConfig::tls));
    Ok(async move { service.start_service(Some(Arc::new(sockets.into())), closing, 1).await })
}

pub fn tls(gateway: &Arc<Gateway>) -> Result<TlsSettings> {
    let mut settings = TlsSettings::intermediate("", "")?;
    settings.set_cert_resolver(Arc::new(CurrentCertificate(gateway.clone())));
    settings.enable_h2();
    Ok(settings)
}

/// Gives each handshake the certificate of the current snapshot.
struct CurrentCertificate(Arc<Gateway>);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.snapshot.load().settings.certificate.clone()
    }
}

impl std::fmt::Debug for CurrentCertificate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("CurrentCertificate")
    }
}
