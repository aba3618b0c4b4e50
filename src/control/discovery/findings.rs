//! What one source of workers last said, as its task leaves it for the publisher.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::{self, Seconds};
use crate::config::{WorkerConfig, WorkerUrl};

/// By the source's own name for each.
pub type Workers = BTreeMap<String, WorkerConfig>;

pub struct Findings {
    /// `None` until its first answer.
    workers: Mutex<Option<Workers>>,
    problem: Mutex<Option<String>>,
    freshness: Mutex<Freshness>,
    pool: String,
    subject: String,
    changed: Arc<Notify>,
}

#[derive(Clone, Copy, Default)]
struct Freshness {
    /// When the source last vouched for the workers.
    confirmed_at: Seconds,
    is_failing: bool,
}

impl Findings {
    pub fn new(pool: &str, subject: String, changed: Arc<Notify>) -> Self {
        Self {
            workers: Mutex::default(),
            problem: Mutex::default(),
            freshness: Mutex::default(),
            pool: pool.into(),
            subject,
            changed,
        }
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
        self.confirm();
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

    /// Notes that the source has answered, so that the workers are current.
    pub fn confirm(&self) {
        *self.freshness.lock() = Freshness { confirmed_at: clock::now(), is_failing: false };
    }

    /// Notes that the source cannot be asked. The last known workers stay for as long as they are well.
    pub fn fail(&self, cause: String) {
        self.freshness.lock().is_failing = true;
        self.set_problem(Some(cause));
    }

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

    /// Forgets the workers that have been in doubt since the source last answered, if it is failing.
    pub fn forget_unconfirmed(&self, is_in_doubt: impl Fn(&WorkerUrl, Seconds) -> bool) {
        // The workers are locked first, so that a new answer cannot come between the test and the removal.
        let mut workers = self.workers.lock();
        let Freshness { confirmed_at, is_failing } = *self.freshness.lock();
        if is_failing && let Some(workers) = &mut *workers {
            workers.retain(|_, worker| !is_in_doubt(&worker.url, confirmed_at));
        }
    }
}
