//! The workers that have been registered through the admin listener.

mod file;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use self::file::Pools;
use crate::config::{Config, WorkerConfig, WorkerUrl};
use crate::error::Refusal;
use crate::throttle::throttled;

/// Each costs a task and a check a second, so a caller that never removes any must meet a limit.
const MAX_WORKERS: usize = 10_000;
const STATE_FOLDER_VARIABLE: &str = "SHUNTER_STATE_DIR";
/// Names the file in which the process before an upgrade has left its workers.
const HANDOVER_VARIABLE: &str = "SHUNTER_UPGRADE_WORKERS";

/// Each change is in force when it returns, so that a caller can stop a worker as soon as it has removed it.
pub struct Registry {
    state: Mutex<State>,
    changed: Arc<Notify>,
    path: Option<PathBuf>,
}

#[derive(Default)]
struct State {
    pools: Pools,
    is_unsaved: bool,
    /// A new process has been given the workers, and would miss a change.
    is_handed_over: bool,
    receipts: Vec<oneshot::Sender<()>>,
}

impl Registry {
    /// Starts with the workers of the process before.
    pub(super) fn open(changed: Arc<Notify>) -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let path = variable(STATE_FOLDER_VARIABLE).map(|folder| folder.join("workers.toml"));
        let handed = variable(HANDOVER_VARIABLE);
        let pools = handed.as_deref().or(path.as_deref()).map(file::read).transpose()?.unwrap_or_default();
        Ok(Self { state: State { pools, is_unsaved: handed.is_some(), ..State::default() }.into(), changed, path })
    }

    /// Runs an upgrade, which is to set the given variable for the new process. Unless it fails, changes are refused.
    pub async fn hand_over<T>(&self, upgrade: impl AsyncFnOnce((&str, &Path)) -> Result<T>) -> Result<T> {
        let pools = {
            let state = &mut *self.state.lock();
            state.is_handed_over = true;
            state.pools.clone()
        };
        let outcome = async {
            let copy = (!pools.is_empty()).then(|| file::draft(&std::env::temp_dir(), pools)).transpose();
            let copy = copy.context("cannot hand over the registered workers")?;
            upgrade((HANDOVER_VARIABLE, copy.as_ref().map_or(Path::new(""), |copy| copy.path()))).await
        };
        outcome.await.inspect_err(|_| self.state.lock().is_handed_over = false)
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
            if state.is_handed_over {
                return Err(Refusal::unavailable("upgrading", "The gateway is being upgraded; try again."));
            }
            state.is_unsaved = true;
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
        let state = &mut *self.state.lock();
        let is_open = |name: &String| config.pools.get(name).is_some_and(|pool| pool.registration);
        state.is_unsaved |= state.pools.extract_if(.., |name, _| !is_open(name)).count() > 0;
    }

    /// Writes the changes so far, all in one. After a failure they stay in force, and the next call tries again.
    pub(super) async fn save(&self) {
        let Some(path) = self.path.clone() else { return };
        let pools = match &mut *self.state.lock() {
            State { is_unsaved: false, .. } | State { is_handed_over: true, .. } => return,
            State { pools, is_unsaved, .. } => {
                *is_unsaved = false;
                pools.clone()
            }
        };
        let write = move || file::write(&path, pools).with_context(|| path.display().to_string());
        if let Ok(Err(error)) = tokio::task::spawn_blocking(write).await {
            throttled!(error, "a restart would lose changes to the registered workers: {error:#}");
            self.state.lock().is_unsaved = true;
        }
    }
}
