//! What one source of workers last said, as its task leaves it for the publisher.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::WorkerConfig;

/// By the source's own name for each.
pub type Workers = BTreeMap<String, WorkerConfig>;

pub struct Findings {
    /// `None` until its first answer.
    workers: Mutex<Option<Workers>>,
    problem: Mutex<Option<String>>,
    pool: String,
    subject: String,
    changed: Arc<Notify>,
}

impl Findings {
    pub fn new(pool: &str, subject: String, changed: Arc<Notify>) -> Self {
        Self { workers: Mutex::default(), problem: Mutex::default(), pool: pool.into(), subject, changed }
    }

    pub fn has_answered(&self) -> bool {
        self.workers.lock().is_some()
    }

    pub fn workers(&self) -> Vec<WorkerConfig> {
        let mut workers = Vec::from_iter(self.workers.lock().iter().flat_map(Workers::values).cloned());
        // A pod's successor may already have its address, and the first entry for an address wins.
        workers.sort_by_key(|worker| worker.drain);
        workers
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    pub fn set_all(&self, workers: Workers) {
        let known = &mut *self.workers.lock();
        if known.as_ref() != Some(&workers) {
            log::info!("pool {}: {}: {} found", self.pool, self.subject, workers.len());
            *known = Some(workers);
            self.changed.notify_one();
        }
    }

    /// Costs the same however many others there are, since a rollout brings several events for every pod.
    pub fn set(&self, name: String, worker: Option<WorkerConfig>) {
        let mut known = self.workers.lock();
        let known = known.get_or_insert_default();
        if known.get(&name) != worker.as_ref() {
            match worker {
                Some(worker) => known.insert(name, worker),
                None => known.remove(&name),
            };
            self.changed.notify_one();
        }
    }

    /// Leaves the last known workers as they are.
    pub fn set_problem(&self, problem: Option<String>) {
        let problem = problem.map(|problem| format!("{}: {problem}", self.subject));
        if std::mem::replace(&mut *self.problem.lock(), problem.clone()) != problem {
            match problem {
                Some(problem) => log::warn!("pool {}: {problem}", self.pool),
                None => log::info!("pool {}: {}: all is well again", self.pool, self.subject),
            }
            self.changed.notify_one();
        }
    }

    /// Forgets the workers that are down, if the source is failing.
    pub fn forget_unconfirmed(&self, is_down: impl Fn(&WorkerConfig) -> bool) {
        if self.problem().is_some() {
            self.workers.lock().iter_mut().for_each(|known| known.retain(|_, worker| !is_down(worker)));
        }
    }
}
