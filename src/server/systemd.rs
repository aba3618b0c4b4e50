//! What the service manager is told. Without one, all of this does nothing.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;

use crate::control::Gateway;

const STATUS_EVERY: Duration = Duration::from_secs(5);

pub fn is_present() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Reports readiness, then keeps the watchdog and the line in `systemctl status` fresh. As a task on the runtime that
/// serves requests, it stops when that does.
pub async fn report(gateway: Arc<Gateway>) {
    if !is_present() {
        return;
    }
    gateway.probed().await;
    notify(&[NotifyState::Ready]);
    let pause = sd_notify::watchdog_enabled().map_or(STATUS_EVERY, |limit| STATUS_EVERY.min(limit / 3));
    loop {
        notify(&[NotifyState::Watchdog, NotifyState::Status(&status(&gateway))]);
        tokio::time::sleep(pause).await;
    }
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Makes `pid` the service's main process.
pub fn follow(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

fn status(gateway: &Gateway) -> String {
    let pools = &gateway.snapshot.load().pools;
    let serving = pools.iter().filter(|served| served.pool.can_serve()).count();
    let refused = if gateway.reloads.lock().error.is_some() { "; the last reload was refused" } else { "" };
    format!("{serving} of {} pools can serve, {} requests open{refused}", pools.len(), crate::pipeline::open_requests())
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify systemd: {error}");
    }
}
