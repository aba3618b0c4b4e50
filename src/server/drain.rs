//! Waiting for clients to be done with this process.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::control::Gateway;
use crate::pipeline::open_requests;

/// How long connections with no request get to close by themselves.
const LINGER: Duration = Duration::from_secs(5);
/// The same, for a gateway that is stopped while idle.
const BRIEF_LINGER: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Connections {
    /// Once true, Pingora stops accepting, sends GOAWAY on HTTP/2, and ends each HTTP/1 connection after its next
    /// answer. Every connection holds a receiver, from before its TLS handshake.
    pub closing: watch::Sender<bool>,
    /// These write on their own task, so an answer can still be in the process when its request has ended.
    pub http2: TaskTracker,
}

impl Connections {
    /// Refuses new requests, and ends when the open ones have.
    pub async fn stop(&self, gateway: &Gateway) {
        gateway.stopping.store(true, Ordering::Relaxed);
        let open = open_requests();
        log::info!("stopping once {open} open requests have ended");
        settle(Duration::ZERO, || true).await;
        self.closing.send_replace(true);
        settle(if open == 0 { BRIEF_LINGER } else { LINGER }, || self.http2.is_empty()).await;
    }

    /// Leaves new connections to another process, and serves whatever the present ones still ask.
    pub async fn retire(&self) {
        self.closing.send_replace(true);
        settle(LINGER, || self.closing.is_closed()).await;
    }
}

/// Waits for a moment with no request at which `is_done` holds, or there has been none for `linger`.
async fn settle(linger: Duration, is_done: impl Fn() -> bool) {
    let mut busy_at = Instant::now();
    loop {
        if open_requests() > 0 {
            busy_at = Instant::now();
        } else if is_done() || busy_at.elapsed() >= linger {
            return;
        }
        tokio::time::sleep(POLL).await;
    }
}
