//! Limits on a request's head. Pingora's own allow a megabyte, sent at one byte a minute.

use std::cell::Cell;
use std::time::Duration;

use http::StatusCode;
use pingora::http::RequestHeader;

use crate::clock::{self, Seconds};
use crate::error::Refusal;

/// The engines' HTTP servers may hang up on twice this, which would count against a worker.
const MAX_BYTES: usize = 32 * 1024;

/// How long a connection may wait for its next head: as nginx's, and longer than that of common load balancers, so
/// that they close first.
pub const KEEP_ALIVE: Seconds = 75.0;

tokio::task_local! {
    /// When the next head on this connection must be complete.
    static DUE: Cell<Seconds>;
}

pub fn check_size(head: &RequestHeader) -> Result<(), Refusal> {
    let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    if head.raw_path().len() + headers.sum::<usize>() <= MAX_BYTES {
        return Ok(());
    }
    let message = "The request's path and headers are over the limit of 32 KiB.";
    Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "invalid_request", message))
}

/// Serves an HTTP/1 connection until a head is overdue. One timer does for all its requests, so they set none.
pub async fn with_head_deadlines<T>(patience: Seconds, connection: impl Future<Output = Option<T>>) -> Option<T> {
    let overdue = async {
        while let Ok(left) = Duration::try_from_secs_f64(patience.min(DUE.with(Cell::get) - clock::now())) {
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
    DUE.scope(Cell::new(clock::now() + patience), race).await
}

/// Moves this connection's deadline. HTTP/2 has none.
pub fn expect_next_by(due: Seconds) {
    _ = DUE.try_with(|cell| cell.set(due));
}
