//! A reload that gives its outcome, which a signal cannot. It is what `systemctl reload` runs.
//!
//! The socket is in Linux's abstract namespace and named for the process, so it needs no file and follows an upgrade.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::control::{Gateway, Reread};
use crate::error::Diagnostic;
use crate::supervise::supervise;

fn address(pid: u32) -> String {
    format!("\0shunter/reload/{pid}")
}

pub fn listen(gateway: Arc<Gateway>, reread: Reread) {
    let listener = match UnixListener::bind(address(std::process::id())) {
        Ok(listener) => listener,
        Err(error) => return log::warn!("`systemctl reload` will fail, though saved files are still loaded: {error}"),
    };
    supervise("the reload socket", (Arc::new(listener), gateway, reread), accept).detach();
}

async fn accept((listener, gateway, reread): (Arc<UnixListener>, Arc<Gateway>, Reread)) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => _ = answer(client, &gateway, &reread).await,
            // The process is most likely out of descriptors.
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn answer(mut client: UnixStream, gateway: &Gateway, reread: &Reread) -> Result<()> {
    // Such a socket has no permissions, so this admits those who could send a signal.
    ensure!([0, geteuid().as_raw()].contains(&client.peer_cred()?.uid()));
    _ = reread().await;
    let refusal = serde_json::to_vec(&gateway.reloads.lock().error)?;
    Ok(client.write_all(&refusal).await?)
}

/// Ends once the files are in force in the gateway `pid`, or it has refused them.
#[tokio::main(flavor = "current_thread")]
pub async fn request(pid: u32) -> Result<()> {
    let ask = async {
        let mut gateway = UnixStream::connect(address(pid)).await?;
        let mut answer = Vec::new();
        ensure!(gateway.peer_cred()?.pid() == pid.try_into().ok(), "another process has its socket");
        gateway.read_to_end(&mut answer).await?;
        Ok(serde_json::from_slice::<Option<Diagnostic>>(&answer)?)
    };
    let refusal = ask.await.with_context(|| format!("no answer from process {pid}"))?;
    refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
}
