//! The process: its threads, its signals, and its life from start to stop or upgrade.

mod drain;
mod farewell;
mod learned;
mod listen;
mod owners;
mod quotas;
pub mod reload;
mod systemd;
mod upgrade;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures::future::OptionFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;

use self::drain::Connections;
use self::farewell::Farewell;
use self::upgrade::{Listeners, Predecessor};
use crate::admin::Admin;
use crate::control::{self, ConfigSource, Gateway};
use crate::ingress::Front;
use crate::pipeline::open_requests;
use crate::supervise::supervise;

/// Where the process listens, with any port 0 filled in.
pub struct Addresses {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
}

/// Serves until told to stop. `on_start` runs within the runtime once both listeners are open.
pub fn run(source: ConfigSource, on_start: impl FnOnce(&Addresses)) -> Result<()> {
    let (predecessor, inherited) = Predecessor::find()?.unzip();
    let (files, settings) = source.load(None);
    let settings = settings?;
    // Pingora loads these as it starts, and would panic.
    pingora::tls::load_platform_certs_incl_env_into_store(&mut rustls::RootCertStore::empty()).map_err(|error| {
        anyhow!("cannot read the system's certificates; check SSL_CERT_FILE: {}", error.root_cause())
    })?;
    let server = &settings.config.server;
    let [main, admin] = inherited.map(|sockets| sockets.map(Some)).unwrap_or_default();
    let listeners = [listen::bind(server.listen, main)?, listen::bind(server.admin, admin)?];
    // Each stream takes two descriptors, and a shell's usual limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    // Pingora's own timers would wake a thread a hundred times a second, even with no traffic.
    pingora::time::fast_timeout::set_fast_timeout_to_tokio_threshold(Some(Duration::ZERO));
    let runtime = runtime(server.threads)?;
    let outcome = runtime.block_on(async {
        let mut hangup = signal(SignalKind::hangup())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let terminate = signal(SignalKind::terminate())?;
        let upgrade = signal(SignalKind::user_defined2())?;
        let config = source.file.clone();
        let (gateway, reread, renewal) = control::start(source, files, settings, listeners[0].local_addr()?)?;
        let farewell = Farewell::default();
        quotas::start(&gateway, config.as_deref(), &farewell);
        if systemd::is_present() {
            reload::listen(gateway.clone(), reread.clone());
        }
        let reloads = async {
            while hangup.recv().await.is_some() {
                reread();
            }
        };
        let _sharing = supervise("the sharing of stored responses", gateway.clone(), owners::share_with_replicas);
        let life = async {
            let (connections, accepting) =
                start(&gateway, &listeners, predecessor.as_ref(), &farewell, on_start).await?;
            tokio::select! {
                () = serve(&gateway, listeners, connections, terminate, upgrade, &farewell) => {}
                Err(_) = accepting => bail!("a listener has panicked, so the process ends"),
            }
            // When a service's main process exits, systemd kills the rest, with whatever streams they still have.
            OptionFuture::from(predecessor.map(Predecessor::exited)).await;
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = life => outcome,
            _ = interrupt.recv() => Ok(()),
            () = reloads => Err(anyhow!("signals no longer arrive, so the process ends")),
            _ = renewal => Err(anyhow!("reloads and changes of health no longer take effect, so the process ends")),
        };
        tokio::join!(gateway.telemetry.flush(), farewell.take());
        outcome
    });
    runtime.shutdown_background();
    outcome
}

fn runtime(threads: Option<NonZeroUsize>) -> std::io::Result<Runtime> {
    match threads.map_or_else(std::thread::available_parallelism, Ok)?.get() {
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

/// Begins to accept connections: at once, or in an upgrade once this process can serve them as well as the old one.
async fn start(
    gateway: &Arc<Gateway>,
    [main, admin]: &Listeners,
    predecessor: Option<&Predecessor>,
    farewell: &Farewell,
    on_start: impl FnOnce(&Addresses),
) -> Result<(Connections, JoinHandle<()>)> {
    let addresses = Addresses { listen: main.local_addr()?, admin: admin.local_addr()? };
    let connections = Connections::default();
    let has_tls = gateway.snapshot.load().settings.certificate.is_some();
    let tls = has_tls.then(|| listen::tls(gateway)).transpose()?;
    let front = Front::new(gateway, &connections.http2);
    let main = listen::service(front, main, tls, connections.closing.subscribe())?;
    let admin = listen::service(Admin::timed(gateway), admin, None, connections.closing.subscribe())?;
    if let Some(predecessor) = predecessor {
        tokio::join!(gateway.probed(), owners::take_over(gateway, farewell));
        learned::take_over(gateway);
        predecessor.relieve()?;
    }
    let accepting = tokio::spawn(async { _ = tokio::join!(main, admin) });
    let scheme = if has_tls { "https" } else { "http" };
    log::info!("listening on {scheme}://{}, admin on http://{}", addresses.listen, addresses.admin);
    on_start(&addresses);
    Ok((connections, accepting))
}

/// Ends once the process has been stopped or replaced, and its clients are done.
async fn serve(
    gateway: &Arc<Gateway>,
    listeners: Listeners,
    connections: Connections,
    mut terminate: Signal,
    upgrade: Signal,
    farewell: &Farewell,
) {
    let reporter = supervise("the reports to systemd", gateway.clone(), systemd::report);
    let successor = tokio::select! {
        pid = replaced(gateway, listeners, upgrade, farewell) => Some(pid),
        _ = terminate.recv() => None,
    };
    let drained = async {
        if let Some(pid) = successor {
            reporter.abort();
            log::info!("process {pid} has taken over; this one ends with its {} open requests", open_requests());
            connections.retire().await;
        } else {
            systemd::stopping();
            connections.stop(gateway).await;
        }
    };
    let limit = gateway.snapshot.load().settings.config.timeouts.drain;
    if tokio::time::timeout(limit.0, drained).await.is_err() {
        log::warn!("cutting {} requests that are still open after {limit}", open_requests());
    }
}

/// Tries an upgrade at each signal, until one works.
async fn replaced(gateway: &Arc<Gateway>, listeners: Listeners, mut signal: Signal, farewell: &Farewell) -> u32 {
    loop {
        signal.recv().await;
        log::info!("upgrading");
        let offer = owners::offer(gateway, farewell);
        let owners = (owners::SOCKET_VARIABLE, offer.as_ref().map_or(Path::new(""), |offer| &offer.socket));
        let file = learned::save(gateway).await;
        let learned = (learned::FILE_VARIABLE, file.as_ref().map_or(Path::new(""), |file| file.path()));
        let hand_over =
            async |workers: (&str, &Path)| upgrade::hand_over(&listeners, &[workers, owners, learned]).await;
        match gateway.registry.hand_over(hand_over).await {
            Ok(pid) => {
                if let Some(offer) = offer {
                    offer.task.detach();
                }
                return pid;
            }
            Err(error) => log::error!("the upgrade failed, and this process goes on: {error:#}"),
        }
    }
}
