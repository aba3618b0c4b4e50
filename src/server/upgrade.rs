//! Hands the listening sockets to a new process, so that no connection is refused while the binary changes.
//!
//! The new process inherits them, and has a socket to the old one as its standard input. Once it could serve, it sends
//! its process id, and the old one confirms. Until then, either may give up.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::systemd;

/// The inherited listeners' descriptors, with a space between.
const LISTENERS: &str = "SHUNTER_UPGRADE_LISTENERS";
/// Marks a go-between that starts the new process and exits. That makes it systemd's child, whose death systemd sees.
const DETACH: &str = "SHUNTER_UPGRADE_DETACH";
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);

/// The main listener and the admin one.
pub type Listeners = [TcpListener; 2];

/// Gives the id of the process that has taken over. Dropping the future calls the upgrade off.
pub async fn hand_over(listeners: &Listeners, variables: &[(&str, &Path)]) -> Result<u32> {
    ensure!(std::process::id() != 1, "this is process 1, whose exit would end the container");
    let mut channel = start_successor(listeners, variables).context("cannot start the new binary")?;
    let answer = tokio::time::timeout(HANDOVER_TIMEOUT, channel.read_u32()).await;
    let pid = answer.context("the new process was not ready in time")?.ok().context("the new process gave up")?;
    // First, since systemd only listens to the process that it holds for the main one.
    systemd::follow(pid);
    if let Err(error) = channel.write_u8(1).await {
        systemd::follow(std::process::id());
        return Err(error.into());
    }
    // It closes as this process exits, which the new one may be waiting for.
    std::mem::forget(channel);
    Ok(pid)
}

fn start_successor([main, admin]: &Listeners, variables: &[(&str, &Path)]) -> std::io::Result<tokio::net::UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    // Unlike the originals, these stay open across `exec`.
    let (main, admin) = (rustix::io::dup(main)?, rustix::io::dup(admin)?);
    tokio::process::Command::from(same_command())
        .env(LISTENERS, format!("{} {}", main.as_raw_fd(), admin.as_raw_fd()))
        .env(DETACH, "1")
        .envs(variables.iter().copied())
        .env_remove("WATCHDOG_PID")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    ours.set_nonblocking(true)?;
    ours.try_into()
}

/// Goes by the name that this process was started under, which leads to the new file even through a symlink.
fn same_command() -> Command {
    let mut arguments = std::env::args_os();
    let mut command = Command::new(arguments.next().unwrap_or_default());
    command.args(arguments);
    command
}

/// The process that this one replaces.
pub struct Predecessor(UnixStream);

impl Predecessor {
    /// `None` unless this process was started by an upgrade. To be called once.
    pub fn find() -> Result<Option<(Self, Listeners)>> {
        let Ok(descriptors) = std::env::var(LISTENERS) else { return Ok(None) };
        let (main, admin) = descriptors.split_once(' ').context(LISTENERS)?;
        let (main, admin): (usize, usize) = (main.parse()?, admin.parse()?);
        if std::env::var_os(DETACH).is_some() {
            // `ListenFd` is given a range, of which it touches only what is taken. From 0, an index is a descriptor.
            let range = [("LISTEN_FDS_FIRST_FD", 0), ("LISTEN_FDS", main.max(admin) + 1)];
            same_command().env_remove(DETACH).envs(range.map(|(name, value)| (name, value.to_string()))).spawn()?;
            std::process::exit(0);
        }
        let mut inherited = ListenFd::from_env();
        let mut take = |descriptor| inherited.take_tcp_listener(descriptor)?.context(LISTENERS);
        let listeners = [take(main)?, take(admin)?];
        Ok(Some((Self(std::io::stdin().as_fd().try_clone_to_owned()?.into()), listeners)))
    }

    /// Says that this process is ready, and waits for the old one to agree.
    pub fn relieve(&self) -> Result<()> {
        let mut channel = &self.0;
        let agreed = channel.write_all(&std::process::id().to_be_bytes()).and_then(|()| channel.read_exact(&mut [0]));
        agreed.ok().context("the old process called the upgrade off")
    }

    pub async fn exited(mut self) {
        _ = tokio::task::spawn_blocking(move || self.0.read(&mut [0])).await;
    }
}
