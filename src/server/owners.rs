//! Tells other processes which tenant owns each stored response: the other side of an upgrade, and the replicas.
//!
//! In an upgrade, the old process sends a line for each response, one with the tenants' counts, and then an empty one.
//! From then on each side tells the other its news of both, since the old process still has requests to finish.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast::Receiver;
use tokio_util::task::AbortOnDropHandle;

use super::farewell::Farewell;
use super::quotas::Handover;
use crate::control::{Gateway, Snapshot};
use crate::pipeline::STORED_RESPONSES;
use crate::replicas::{OwnersLink, Store};
use crate::throttle::throttled;

/// The path of the old process's socket. It is empty or missing if there is nothing to hand over.
pub const SOCKET_VARIABLE: &str = "SHUNTER_UPGRADE_OWNERS";
/// The pause before the store is tried again.
const PAUSE: Duration = Duration::from_millis(500);
/// How often each side of an upgrade looks for changes in the tenants' counts.
const COUNTS_INTERVAL: Duration = Duration::from_millis(20);

/// The old process's side. Dropping it calls the handover off.
pub struct Offer {
    pub socket: PathBuf,
    pub task: AbortOnDropHandle<io::Result<()>>,
}

/// `None` without tenants, since the workers can then be asked for any response.
pub fn offer(gateway: &Arc<Gateway>, farewell: &Farewell) -> Option<Offer> {
    if gateway.snapshot.load().settings.tenants.is_empty() {
        return None;
    }
    listen(gateway.clone(), farewell.clone())
        .inspect_err(|error| log::warn!("tenants' stored responses and counts cannot be handed over: {error}"))
        .ok()
}

fn listen(gateway: Arc<Gateway>, farewell: Farewell) -> io::Result<Offer> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().permissions(private).tempdir()?;
    let socket = folder.path().join("owners");
    let listener = UnixListener::bind(&socket)?;
    let task = tokio::spawn(async move {
        let (mut successor, _) = listener.accept().await?;
        drop((listener, folder));
        let news = STORED_RESPONSES.subscribe();
        successor.write_all(&tokio::task::spawn_blocking(|| STORED_RESPONSES.export()).await?).await?;
        successor.write_all(&Handover::default().news(&gateway)).await?;
        successor.write_all(b"\n").await?;
        farewell.awaits(exchange(BufReader::new(successor), news, gateway, farewell.clone()));
        Ok(())
    });
    Ok(Offer { socket, task: AbortOnDropHandle::new(task) })
}

/// The new process's side, which returns once it has all that the old one knew.
pub async fn take_over(gateway: &Arc<Gateway>, farewell: &Farewell) {
    let Some(socket) = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()) else { return };
    let connected = async {
        let mut predecessor = BufReader::new(UnixStream::connect(socket).await?);
        enter_lines(&mut predecessor, gateway).await?;
        io::Result::Ok(predecessor)
    };
    match connected.await {
        Ok(predecessor) => {
            farewell.awaits(exchange(predecessor, STORED_RESPONSES.subscribe(), gateway.clone(), farewell.clone()));
        }
        Err(error) => log::warn!("tenants' stored responses and counts were not handed over: {error}"),
    }
}

/// Ends when either process does.
async fn exchange(peer: BufReader<UnixStream>, mut news: Receiver<Bytes>, gateway: Arc<Gateway>, farewell: Farewell) {
    let (reader, mut writer) = tokio::io::split(peer);
    let write = async {
        let mut counts = Handover::default();
        let mut tick = tokio::time::interval(COUNTS_INTERVAL);
        // After a failed write, what the other process wrote before it ended is still to be read.
        loop {
            tokio::select! {
                biased;
                _ = tick.tick() => { _ = writer.write_all(&counts.news(&gateway)).await; }
                received = news.recv() => match received {
                    Ok(line) => _ = writer.write_all(&line).await,
                    Err(error) => log::warn!("stored responses were not handed over: {error}"),
                },
                () = farewell.begun() => break,
            }
        }
        _ = writer.write_all(&counts.news(&gateway)).await;
    };
    let mut reader = BufReader::new(reader);
    tokio::select! {
        _ = enter_lines(&mut reader, &gateway) => {}
        () = write => {}
    }
}

/// Enters records up to an empty line or the end. The counts are a JSON object, and a response's owner is a list.
async fn enter_lines(peer: &mut (impl AsyncBufReadExt + Unpin), gateway: &Gateway) -> io::Result<()> {
    let mut line = Vec::new();
    while peer.read_until(b'\n', &mut line).await? > 1 {
        if line.starts_with(b"{") {
            Handover::enter(&line, gateway);
        } else {
            STORED_RESPONSES.import(&line, gateway);
        }
        line.clear();
    }
    Ok(())
}

/// Shares the owners through whichever store the config names, while it has tenants.
pub async fn share_with_replicas(gateway: Arc<Gateway>) {
    let store_in_force =
        |Snapshot { settings, .. }: &Snapshot| settings.store.clone().filter(|_| !settings.tenants.is_empty());
    gateway.follow(store_in_force, |store| OptionFuture::from(store.map(|store| share(store, &gateway)))).await;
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
