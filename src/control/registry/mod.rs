//! The workers that have been registered through the admin listener.

mod file;

use std::fmt::Display;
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
pub const STATE_FOLDER_VARIABLE: &str = "SHUNTER_STATE_DIR";
/// Names the file in which the process before an upgrade has left its workers.
const HANDOVER_VARIABLE: &str = "SHUNTER_UPGRADE_WORKERS";

/// Each change is saved and in force when it returns, so that a caller can stop a worker as soon as it has removed it.
/// A change that cannot be saved has no effect.
pub struct Registry {
    state: Mutex<RegistryState>,
    /// Whether a new process has been given the workers, and would miss a change. It is locked for each save.
    is_handed_over: tokio::sync::Mutex<bool>,
    /// Signalled when there is something to save.
    unsaved: Notify,
    /// Signalled when there is something to publish.
    changed: Arc<Notify>,
    path: Option<PathBuf>,
}

#[derive(Default)]
struct RegistryState {
    /// The workers that are in force.
    pools: Pools,
    /// Whether the file lacks something that is in force.
    is_file_stale: bool,
    pending: Vec<RegistryChange>,
    /// The receipts of changes that are saved, and not yet in a snapshot.
    receipts: Vec<ChangeReceipt>,
}

/// Tells a caller the outcome of its change.
type ChangeReceipt = oneshot::Sender<Result<(), Refusal>>;

struct RegistryChange {
    pool: String,
    edit: WorkerEdit,
    receipt: ChangeReceipt,
}

enum WorkerEdit {
    Put(Box<WorkerConfig>),
    Remove(WorkerUrl),
}

impl Registry {
    /// Starts with the workers of the process before.
    pub(super) fn open(changed: Arc<Notify>) -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let path = variable(STATE_FOLDER_VARIABLE).map(|folder| folder.join("workers.toml"));
        let handed = variable(HANDOVER_VARIABLE);
        let pools = handed.as_deref().or(path.as_deref()).map(file::read).transpose()?.unwrap_or_default();
        let state = RegistryState { pools, is_file_stale: handed.is_some(), ..RegistryState::default() };
        Ok(Self { state: state.into(), is_handed_over: false.into(), unsaved: Notify::new(), changed, path })
    }

    /// Runs an upgrade, which is to set the given variable for the new process. Unless it fails, changes are refused.
    pub async fn hand_over<T>(&self, upgrade: impl AsyncFnOnce((&str, &Path)) -> Result<T>) -> Result<T> {
        *self.is_handed_over.lock().await = true;
        let pools = self.state.lock().pools.clone();
        let attempt = async {
            let copy = (!pools.is_empty()).then(|| file::draft(&std::env::temp_dir(), &pools)).transpose();
            let copy = copy.context("cannot hand over the registered workers")?;
            upgrade((HANDOVER_VARIABLE, copy.as_ref().map_or(Path::new(""), |copy| copy.path()))).await
        };
        let outcome = attempt.await;
        *self.is_handed_over.lock().await = outcome.is_ok();
        outcome
    }

    pub fn get(&self, pool: &str, url: &WorkerUrl) -> Option<WorkerConfig> {
        self.state.lock().pools.get(pool)?.iter().find(|worker| worker.url == *url).cloned()
    }

    /// Adds a worker, or replaces the one with its URL.
    pub async fn put(&self, pool: &str, worker: WorkerConfig) -> Result<(), Refusal> {
        self.change(pool, WorkerEdit::Put(worker.into())).await
    }

    pub async fn remove(&self, pool: &str, url: &WorkerUrl) -> Result<(), Refusal> {
        self.change(pool, WorkerEdit::Remove(url.clone())).await
    }

    async fn change(&self, pool: &str, edit: WorkerEdit) -> Result<(), Refusal> {
        let (receipt, outcome) = oneshot::channel();
        self.state.lock().pending.push(RegistryChange { pool: pool.into(), edit, receipt });
        self.unsaved.notify_one();
        outcome.await.unwrap_or_else(|_| Err(not_saved("the task that saves it has failed")))
    }

    pub(super) fn workers(&self, pool: &str) -> Vec<WorkerConfig> {
        self.state.lock().pools.get(pool).cloned().unwrap_or_default()
    }

    /// The receipts of the changes so far, which the next snapshot will have.
    pub(super) fn take_receipts(&self) -> Vec<ChangeReceipt> {
        std::mem::take(&mut self.state.lock().receipts)
    }

    /// Forgets the pools that no longer opt in.
    pub(super) fn forget_closed(&self, config: &Config) {
        let state = &mut *self.state.lock();
        let is_open = |name: &String| config.pools.get(name).is_some_and(|pool| pool.registration);
        if state.pools.extract_if(.., |name, _| !is_open(name)).count() > 0 {
            state.is_file_stale = true;
            self.unsaved.notify_one();
        }
    }

    /// Saves changes and puts them in force. It runs as a task of its own, so that a slow disk delays no snapshot.
    pub(super) async fn keep_saved(&self) {
        loop {
            self.commit().await;
            self.unsaved.notified().await;
        }
    }

    /// Saves all pending changes in one write.
    async fn commit(&self) {
        let is_handed_over = self.is_handed_over.lock().await;
        let changes = std::mem::take(&mut self.state.lock().pending);
        if *is_handed_over {
            let refusal = Refusal::unavailable("upgrading", "The gateway is being upgraded; try again.");
            return refuse(changes.into_iter().map(|change| change.receipt), &refusal);
        }
        if changes.is_empty() && !self.state.lock().is_file_stale {
            return;
        }
        let mut pools = self.state.lock().pools.clone();
        let mut receipts = Vec::new();
        for RegistryChange { pool, edit, receipt } in changes {
            match edit.apply(&mut pools, &pool) {
                Ok(()) => receipts.push(receipt),
                Err(refusal) => refuse([receipt], &refusal),
            }
        }
        match self.write(pools).await {
            Ok(pools) => {
                let state = &mut *self.state.lock();
                state.pools = pools;
                state.is_file_stale = false;
                state.receipts.extend(receipts);
                self.changed.notify_one();
            }
            Err(error) => {
                throttled!(error, "cannot save the registered workers: {error:#}");
                refuse(receipts, &not_saved(error.root_cause()));
            }
        }
    }

    /// Writes the file if there is one, and gives the workers back.
    async fn write(&self, pools: Pools) -> Result<Pools> {
        let Some(path) = self.path.clone() else { return Ok(pools) };
        let write = move || file::write(&path, &pools).with_context(|| path.display().to_string()).map(|()| pools);
        tokio::task::spawn_blocking(write).await?
    }
}

impl WorkerEdit {
    fn apply(self, pools: &mut Pools, pool: &str) -> Result<(), Refusal> {
        let workers = pools.entry(pool.into()).or_default();
        match self {
            Self::Remove(url) => workers.retain(|worker| worker.url != url),
            Self::Put(worker) => match workers.iter().position(|known| known.url == worker.url) {
                Some(at) => workers[at] = *worker,
                None if workers.len() < MAX_WORKERS => workers.push(*worker),
                None => {
                    let message = format!("Pool `{pool}` already has {MAX_WORKERS} registered workers.");
                    return Err(Refusal::new(StatusCode::CONFLICT, "too_many_workers", message));
                }
            },
        }
        Ok(())
    }
}

fn refuse(receipts: impl IntoIterator<Item = ChangeReceipt>, refusal: &Refusal) {
    for receipt in receipts {
        _ = receipt.send(Err(refusal.clone()));
    }
}

fn not_saved(cause: impl Display) -> Refusal {
    Refusal::unavailable("not_saved", format!("The change cannot be saved, so it has no effect: {cause}."))
}
