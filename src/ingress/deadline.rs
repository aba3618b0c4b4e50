//! Deadlines on a client, where Pingora's own would let a head come at one byte a minute.

use std::cell::Cell;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use crate::clock::{self, Seconds};

/// How long a connection may wait for its next head: as nginx's, and longer than that of common load balancers, so
/// that they close first.
const KEEP_ALIVE: Seconds = 75.0;

tokio::task_local! {
    /// When the next head on this connection must be complete. HTTP/2 has no such deadline.
    static DUE: Cell<Seconds>;
}

/// Serves an HTTP/1 connection until a head is overdue. One timer does for all its requests, so they set none.
pub async fn with_head_deadlines<T>(timeout: Seconds, connection: impl Future<Output = Option<T>>) -> Option<T> {
    let overdue = async {
        while let Ok(left) = Duration::try_from_secs_f64(timeout.min(DUE.with(Cell::get) - clock::now())) {
            tokio::time::sleep(left).await;
        }
    };
    let race = async {
        tokio::select! {
            biased;
            served = connection => served,
            () = overdue => None,
        }
    };
    DUE.scope(Cell::new(clock::now() + timeout), race).await
}

pub fn head_arrived() {
    _ = DUE.try_with(|due| due.set(Seconds::INFINITY));
}

pub fn await_next_head(timeout: Seconds) {
    _ = DUE.try_with(|due| due.set(clock::now() + timeout.max(KEEP_ALIVE)));
}

/// `None` if `work` takes too long. Most reads and writes end at once, and then no timer is made.
pub async fn within<T>(timeout: Duration, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    match futures::poll!(&mut work) {
        Poll::Ready(done) => Some(done),
        Poll::Pending => tokio::time::timeout(timeout, work).await.ok(),
    }
}
