//! The workers that have been registered through the admin listener.

use std::collections::HashMap;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Gateway;
use crate::config::{Config, WorkerConfig, WorkerUrl};
use crate::error::Refusal;

/// Each costs a task and a check a second, so a caller that never removes any must meet a limit.
const MAX_WORKERS: usize = 10_000;

#[derive(Default)]
pub(super) struct Registry {
    /// By pool, in order of arrival.
    pools: Mutex<HashMap<String, Vec<WorkerConfig>>>,
    /// Each is dropped once the next snapshot is in force.
    receipts: Mutex<Vec<oneshot::Sender<()>>>,
}

impl Registry {
    pub fn workers(&self, pool: &str) -> Vec<WorkerConfig> {
        self.pools.lock().get(pool).cloned().unwrap_or_default()
    }

    /// Forgets the pools that no longer opt in. The result is to be held until the snapshot is stored.
    pub fn begin_snapshot(&self, config: &Config) -> impl Sized + use<> {
        let receipts = std::mem::take(&mut *self.receipts.lock());
        self.pools.lock().retain(|name, _| config.pools.get(name).is_some_and(|pool| pool.registration));
        receipts
    }
}

/// Each change is in force when it returns, so that a caller can stop a worker as soon as it has removed it.
impl Gateway {
    pub fn registered(&self, pool: &str, url: &WorkerUrl) -> Option<WorkerConfig> {
        self.registry.pools.lock().get(pool)?.iter().find(|worker| worker.url == *url).cloned()
    }

    /// Adds a worker, or replaces the one with its URL.
    pub async fn register(&self, pool: &str, worker: WorkerConfig) -> Result<(), Refusal> {
        let add = |workers: &mut Vec<WorkerConfig>| {
            match workers.iter().position(|known| known.url == worker.url) {
                Some(at) => workers[at] = worker,
                None if workers.len() < MAX_WORKERS => workers.push(worker),
                None => {
                    let message = format!("Pool `{pool}` already has {MAX_WORKERS} registered workers.");
                    return Err(Refusal::new(StatusCode::CONFLICT, "too_many_workers", message));
                }
            }
            Ok(())
        };
        self.change_registered(pool, add).await
    }

    pub async fn deregister(&self, pool: &str, url: &WorkerUrl) {
        self.change_registered(pool, |workers| workers.retain(|worker| worker.url != *url)).await;
    }

    async fn change_registered<T>(&self, pool: &str, change: impl FnOnce(&mut Vec<WorkerConfig>) -> T) -> T {
        let outcome = change(self.registry.pools.lock().entry(pool.into()).or_default());
        let (receipt, published) = oneshot::channel();
        self.registry.receipts.lock().push(receipt);
        self.topology_changed.notify_one();
        _ = published.await;
        outcome
    }
}
