//! The connections to one worker that wait for its next request.

use std::net::SocketAddr;

use bytes::BytesMut;
use parking_lot::Mutex;

use super::connection::Connection;
use crate::clock::{self, Seconds};

/// The engines close an idle connection after 5 s.
pub const KEEP_IDLE: Seconds = 4.0;

#[derive(Default)]
pub struct IdleConnections(Mutex<Vec<(Connection, Seconds)>>);

impl IdleConnections {
    pub fn keep(&self, connection: Connection) {
        self.0.lock().push((Connection { buffer: BytesMut::new(), ..connection }, clock::now()));
    }

    /// The connection that was used last, unless it has expired or is known to be closed.
    pub fn take(&self) -> Option<Connection> {
        let (mut connection, since) = self.0.lock().pop()?;
        (clock::now() - since < KEEP_IDLE && connection.is_quiet()).then_some(connection)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Closes those that have expired, and those to any other address than these.
    pub fn prune(&self, addresses: &[SocketAddr]) {
        let now = clock::now();
        self.0.lock().retain(|(kept, since)| now - since < KEEP_IDLE && addresses.contains(&kept.address));
    }
}
