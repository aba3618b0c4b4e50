//! Asks the workers for their models again, when a request names one that none is known to serve.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::prober::Prober;
use super::rate_limit::RateLimit;
use super::snapshot::Snapshot;
use crate::clock;
use crate::engine::event::key;
use crate::engine::openai::models::ModelList;
use crate::fleet::{Status, Worker};

/// A worker that takes longer than this to list its models is left out of a round.
const ROUND_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_UNLISTED_NAMES: usize = 256;

/// The names that one round of questions has found so far and the snapshot lacked. It closes when the round ends.
type Round = watch::Receiver<HashSet<String>>;

pub struct ModelLookup {
    rounds: Mutex<Rounds>,
    /// The hashes of the names that have been asked for in vain.
    unlisted: RwLock<HashSet<u64>>,
}

struct Rounds {
    limit: RateLimit,
    latest: Option<Round>,
}

impl Rounds {
    fn under_way(&self) -> Option<Round> {
        self.latest.clone().filter(|round| round.has_changed().is_ok())
    }
}

impl Default for ModelLookup {
    fn default() -> Self {
        Self {
            rounds: Mutex::new(Rounds { limit: RateLimit::one_every(1.0), latest: None }),
            unlisted: RwLock::default(),
        }
    }
}

impl ModelLookup {
    /// Whether a name has yet to be asked for in vain. Clients that keep inventing names get no more questions.
    pub fn is_worth_asking_for(&self, model: &str) -> bool {
        let unlisted = self.unlisted.read();
        unlisted.len() < MAX_UNLISTED_NAMES && !unlisted.contains(&key(model))
    }

    pub fn record_unlisted(&self, model: &str) {
        let unlisted = &mut *self.unlisted.write();
        if unlisted.len() < MAX_UNLISTED_NAMES {
            unlisted.insert(key(model));
        }
    }

    /// Makes every name worth asking for again. A worker that refuses requests may be refusing their names.
    pub fn forget_unlisted(&self) {
        self.unlisted.write().clear();
    }

    /// Notes that a round has found a model. The limit is for rounds that find nothing.
    pub fn record_found(&self, model: &str) {
        self.unlisted.write().remove(&key(model));
        self.rounds.lock().limit.give_back();
    }

    /// Whether some worker lists `model` now. If one does, its monitor has been told to publish that.
    pub async fn is_listed(&self, model: &str, snapshot: Arc<Snapshot>) -> bool {
        // A round that is under way may have passed a worker just before it loaded the model.
        let earlier = self.rounds.lock().under_way();
        finds(earlier, model).await || finds(self.join_or_start(snapshot), model).await
    }

    fn join_or_start(&self, snapshot: Arc<Snapshot>) -> Option<Round> {
        let rounds = &mut *self.rounds.lock();
        let now = clock::now();
        if rounds.under_way().is_none() && rounds.limit.delay(now) == 0.0 {
            rounds.limit.take(now);
            let (found, round) = watch::channel(HashSet::new());
            rounds.latest = Some(round.clone());
            tokio::spawn(ask_every_worker(snapshot, found));
            return Some(round);
        }
        rounds.under_way()
    }
}

async fn finds(round: Option<Round>, model: &str) -> bool {
    let Some(mut round) = round else { return false };
    round.wait_for(|found| found.contains(model)).await.is_ok()
}

async fn ask_every_worker(snapshot: Arc<Snapshot>, found: watch::Sender<HashSet<String>>) {
    let mut questions = Vec::new();
    for served in snapshot.own_pools() {
        // A worker that lists no model takes any name.
        for worker in
            served.pool.workers.iter().filter(|worker| worker.status == Status::Up && !worker.models.is_empty())
        {
            questions.push(ask(Prober::new(&worker.endpoint, served, ROUND_TIMEOUT), worker, &found));
        }
    }
    futures::future::join_all(questions).await;
}

async fn ask(prober: Prober, worker: &Worker, found: &watch::Sender<HashSet<String>>) {
    let Ok(list) = ModelList::fetch(&prober).await else { return };
    let known: HashSet<_> = worker.models.iter().map(|model| &model.id).collect();
    let new: Vec<_> = list.cards().iter().map(|model| model.id.clone()).filter(|id| !known.contains(id)).collect();
    if !new.is_empty() {
        // The worker's monitor is the one writer of its report.
        worker.endpoint.suspect.notify_one();
        found.send_modify(|found| found.extend(new));
    }
}
