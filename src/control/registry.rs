//! The workers that have been registered through the admin listener.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::config::{Config, WorkerConfig, WorkerUrl};
use crate::error::Refusal;

/// Each costs a task and a check a second, so a caller that never removes any must meet a limit.
const MAX_WORKERS: usize = 10_000;

/// Each change is in force when it returns, so that a caller can stop a worker as soon as it has removed it.
pub struct Registry {
    state: Mutex<State>,
    changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// By pool, in order of arrival.
    pools: BTreeMap<String, Vec<WorkerConfig>>,
    receipts: Vec<oneshot::Sender<()>>,
}

impl Registry {
    pub(super) fn new(changed: Arc<Notify>) -> Self {
        Self { state: Mutex::default(), changed }
    }

    pub fn get(&self, pool: &str, url: &WorkerUrl) -> Option<WorkerConfig> {
        self.state.lock().pools.get(pool)?.iter().find(|worker| worker.url == *url).cloned()
    }

    /// Adds a worker, or replaces the one with its URL.
    pub async fn put(&self, pool: &str, worker: WorkerConfig) -> Result<(), Refusal> {
        let put = |workers: &mut Vec<WorkerConfig>| {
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
        self.change(pool, put).await?
    }

    pub async fn remove(&self, pool: &str, url: &WorkerUrl) -> Result<(), Refusal> {
        self.change(pool, |workers| workers.retain(|worker| worker.url != *url)).await
    }

    async fn change<T>(&self, pool: &str, change: impl FnOnce(&mut Vec<WorkerConfig>) -> T) -> Result<T, Refusal> {
        let (receipt, published) = oneshot::channel();
        let outcome = {
            let state = &mut *self.state.lock();
            state.receipts.push(receipt);
            change(state.pools.entry(pool.into()).or_default())
        };
        self.changed.notify_one();
        _ = published.await;
        Ok(outcome)
    }

    pub(super) fn workers(&self, pool: &str) -> Vec<WorkerConfig> {
        self.state.lock().pools.get(pool).cloned().unwrap_or_default()
    }

    /// Dropping the result tells the callers so far that their changes are in force.
    pub(super) fn take_receipts(&self) -> impl Sized + use<> {
        std::mem::take(&mut self.state.lock().receipts)
    }

    /// Forgets the pools that no longer opt in.
    pub(super) fn forget_closed(&self, config: &Config) {
        self.state.lock().pools.retain(|name, _| config.pools.get(name).is_some_and(|pool| pool.registration));
    }
}
