//! Tells other processes which tenant owns each stored response: the other side of an upgrade, and the replicas.
//!
//! In an upgrade, the old process sends a line for each response and then an empty one. From then on each side tells
//! the other of its new ones, since the old process still has requests to finish.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio_util::task::AbortOnDropHandle;

use crate::control::Gateway;
use crate::pipeline::STORED_RESPONSES;
use crate::replicas::{OwnersLink, Store};
use crate::throttle::throttled;

/// The path of the old process's socket. It is empty or missing if there is nothing to hand over.
pub const SOCKET_VARIABLE: &str = "SHUNTER_UPGRADE_OWNERS";
/// The pause before the store is tried again, and between two looks at the config.
const PAUSE: Duration = Duration::from_millis(500);

/// The old process's side. Dropping it calls the handover off.
pub struct Offer {
    pub socket: PathBuf,
    pub task: AbortOnDropHandle<io::Result<()>>,
}

/// `None` without tenants, since the workers can then be asked for any response.
pub fn offer(gateway: &Arc<Gateway>) -> Option<Offer> {
    if gateway.snapshot.load().settings.tenants.is_empty() {
        return None;
    }
    listen(gateway.clone())
        .inspect_err(|error| log::warn!("tenants' stored responses cannot be handed over: {error}"))
        .ok()
}

fn listen(gateway: Arc<Gateway>) -> io::Result<Offer> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().permissions(private).tempdir()?;
    let socket = folder.path().join("owners");
    let listener = UnixListener::bind(&socket)?;
    let task = tokio::spawn(async move {
        let (mut successor, _) = listener.accept().await?;
        drop((listener, folder));
        let news = STORED_RESPONSES.subscribe();
        successor.write_all(&tokio::task::spawn_blocking(|| STORED_RESPONSES.export()).await?).await?;
        successor.write_all(b"\n").await?;
        exchange(BufReader::new(successor), news, gateway).await
    });
    Ok(Offer { socket, task: AbortOnDropHandle::new(task) })
}

/// The new process's side, which returns once it has all that the old one knew.
pub async fn take_over(gateway: &Arc<Gateway>) {
    let Some(socket) = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()) else { return };
    let connected = async {
        let mut predecessor = BufReader::new(UnixStream::connect(socket).await?);
        enter_lines(&mut predecessor, gateway).await?;
        io::Result::Ok(predecessor)
    };
    match connected.await {
        Ok(predecessor) => _ = tokio::spawn(exchange(predecessor, STORED_RESPONSES.subscribe(), gateway.clone())),
        Err(error) => log::warn!("tenants' stored responses were not handed over: {error}"),
    }
}

/// Ends when the other process does.
async fn exchange(peer: BufReader<UnixStream>, mut news: Receiver<Bytes>, gateway: Arc<Gateway>) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(peer);
    let write = async {
        loop {
            match news.recv().await {
                Ok(line) if writer.write_all(&line).await.is_ok() => {}
                Err(RecvError::Lagged(count)) => log::warn!("{count} stored responses were not handed over"),
                // What the other process wrote before it ended is still to be read.
                Ok(_) | Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    };
    let mut reader = BufReader::new(reader);
    tokio::select! {
        ended = enter_lines(&mut reader, &gateway) => ended,
        never = write => never,
    }
}

/// Enters records up to an empty line or the end.
async fn enter_lines(peer: &mut (impl AsyncBufReadExt + Unpin), gateway: &Gateway) -> io::Result<()> {
    let mut line = Vec::new();
    while peer.read_until(b'\n', &mut line).await? > 1 {
        STORED_RESPONSES.import(&line, gateway);
        line.clear();
    }
    Ok(())
}

/// Shares the owners through whichever store the config names, while it has tenants.
pub async fn share_with_replicas(gateway: Arc<Gateway>) {
    let store_in_force = || -> Option<Store> {
        let settings = &gateway.snapshot.load().settings;
        settings.store.clone().filter(|_| !settings.tenants.is_empty())
    };
    loop {
        let store = store_in_force();
        let changed = async {
            while store_in_force() == store {
                tokio::time::sleep(PAUSE).await;
            }
        };
        match store.clone() {
            Some(store) => tokio::select! {
                () = changed => {}
                () = share(store, &gateway) => {}
            },
            None => changed.await,
        }
    }
}

async fn share(store: Store, gateway: &Gateway) {
    let mut link = OwnersLink::new(store, STORED_RESPONSES.subscribe());
    let mut last_cause = String::new();
    loop {
        let kept = gateway.snapshot.load().settings.config.limits.sessions.get();
        let Err(error) = link.share(kept, |record| STORED_RESPONSES.import(record, gateway)).await;
        if std::mem::replace(&mut last_cause, error.to_string()) != last_cause {
            throttled!(warn, "stored responses are not shared, as the replicas' store fails: {error}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}
