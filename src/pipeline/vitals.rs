//! Asks a worker whether it lives, for a request that cannot wait for the next health check.

use std::time::Duration;

use crate::control::ServedPool;
use crate::engine::reply::vitals_route;
use crate::fleet::Worker;
use crate::upstream::{Error, REFUSED};

const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
pub enum Vitals {
    Alive,
    /// Its engine has crashed: it says so, or its port is closed.
    Crashed,
    /// It is slow or out of reach.
    Unknown,
}

impl Vitals {
    pub async fn of(worker: &Worker, served: &ServedPool) -> Self {
        let mut head = worker.endpoint.head("GET", vitals_route(worker.engine));
        if let Some(key) = &served.key {
            head.extend(format!("authorization: Bearer {key}\r\n").bytes());
        }
        match tokio::time::timeout(TIMEOUT, worker.endpoint.send(&served.dialer, &[&head, b"\r\n"])).await {
            Ok(Ok(reply)) if matches!(reply.status.as_u16(), 502 | 503) => Self::Crashed,
            Ok(Ok(_)) => Self::Alive,
            Ok(Err(Error::Connect(REFUSED) | Error::Transfer(_))) => Self::Crashed,
            Ok(Err(Error::Connect(_) | Error::Local(_))) | Err(_) => Self::Unknown,
        }
    }
}
