//! The process: its listeners, its threads, and how it stops.

mod front;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use pingora::apps::ServerApp;
use pingora::listeners::tls::TlsSettings;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::Service as _;
use pingora::services::listening::Service;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::signal::unix::{SignalKind, signal};

use self::front::Front;
use crate::admin::Admin;
use crate::control::{self, Gateway, Origin};
use crate::proxy;

/// Where the process listens, with any port 0 filled in.
pub struct Addresses {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
}

/// Serves until told to stop. `on_start` runs within the runtime once both listeners are open.
pub fn run(origin: Origin, on_start: impl FnOnce(&Addresses)) -> Result<()> {
    let (files, settings) = origin.load(None);
    let settings = settings?;
    let server = settings.config.server.clone();
    // Bound here, since Pingora would retry a busy port for half a minute and then carry on deaf.
    let bind = |address| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    let (main, admin) = (bind(server.listen)?, bind(server.admin)?);
    let addresses = Addresses { listen: main.local_addr()?, admin: admin.local_addr()? };
    // Each stream takes two descriptors, and a shell's usual limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let mut builder = match server.threads.map_or_else(std::thread::available_parallelism, Ok)?.get() {
        1 => tokio::runtime::Builder::new_current_thread(),
        threads => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(async {
        let [mut hangup, mut terminate, mut interrupt] =
            [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let (gateway, reread) = control::start(origin, files, settings)?;
        let (_close, closing) = tokio::sync::watch::channel(false);
        let tls = server.tls.is_some().then(|| tls(&gateway)).transpose()?;
        listen(Front::new(&gateway), main, tls, closing.clone())?;
        listen(Admin::new(&gateway), admin, None, closing)?;
        let scheme = if server.tls.is_some() { "https" } else { "http" };
        log::info!("listening on {scheme}://{}, admin on http://{}", addresses.listen, addresses.admin);
        on_start(&addresses);

        loop {
            tokio::select! {
                _ = hangup.recv() => reread.try_send(()).unwrap_or_default(),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => return Ok(()),
            }
        }
        tokio::select! {
            () = drain(&gateway) => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

fn listen<A>(app: A, socket: TcpListener, tls: Option<TlsSettings>, closing: ShutdownWatch) -> Result<()>
where
    A: ServerApp + Send + Sync + 'static,
{
    let address = socket.local_addr()?.to_string();
    socket.set_nonblocking(true)?;
    let mut sockets = Fds::new();
    sockets.add(address.clone(), socket.into_raw_fd());
    // Pingora's HTTP and TLS layers have read buffers of their own, so the socket's 64 KiB would only add a copy.
    let listener = ListenerConfig::tcp(&address).l4_buffer(L4BufferSettings::default().read(0));
    let mut service = Service::new(address, app);
    service.add_listener(tls.into_iter().fold(listener, ListenerConfig::tls));
    tokio::spawn(async move { service.start_service(Some(Arc::new(sockets.into())), closing, 1).await });
    Ok(())
}

/// Refuses new requests and waits for the open ones.
async fn drain(gateway: &Gateway) {
    gateway.stopping.store(true, Ordering::Relaxed);
    log::info!("stopping once {} open requests have ended", proxy::open_requests());
    let ended = async {
        while proxy::open_requests() > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let limit = gateway.snapshot.load().settings.config.timeouts.drain;
    if tokio::time::timeout(limit.0, ended).await.is_err() {
        log::warn!("cutting {} requests that are still open after {limit}", proxy::open_requests());
    }
}

fn tls(gateway: &Arc<Gateway>) -> Result<TlsSettings> {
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
