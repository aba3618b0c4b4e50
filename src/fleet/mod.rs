//! A pool's live state: load, health, the prefix index and sticky sessions. It outlives every reload.

mod backlog;
mod event;
mod health;
mod lease;
mod load;
mod prefix;
mod speed;
mod view;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwapOption;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use backlog::Job;
pub use event::{FleetEvent, Observer};
pub use health::OutlierState;
pub use lease::{Claim, Lease};
pub use load::{Load, Loads, Mark, Outside, Reading, Totals};
pub use prefix::{Match, PrefixIndex};
pub use view::{Liveness, TargetLoad};
pub use worker::{Description, ModelCard, Report, Status, Target, Worker};

use crate::clock::Seconds;
use crate::config::Limits;
use crate::request::Prompt;

/// Each lock is held for microseconds, never across a scan, a hash or a script.
pub struct Fleet {
    pub loads: Mutex<Loads>,
    pub index: Mutex<PrefixIndex>,
    /// From a session's hash to its target's id.
    pub sticky: Mutex<LruCache<u64, u64>>,
    /// Requests in the pool's queue.
    pub waiting: AtomicUsize,
    /// Signalled when they should be asked again.
    pub changed: Notify,
    /// Targets whose cache events are coming in.
    pub live_feeds: AtomicUsize,
    pub observer: ArcSwapOption<Observer>,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            loads: Mutex::default(),
            index: Mutex::default(),
            sticky: Mutex::new(LruCache::unbounded()),
            waiting: AtomicUsize::new(0),
            changed: Notify::new(),
            live_feeds: AtomicUsize::new(0),
            observer: ArcSwapOption::empty(),
        }
    }
}

impl Fleet {
    /// Gives each rank of `workers` a slot: the one that it had, or else one whose last request has ended.
    pub fn enrol(&self, workers: &[Arc<Worker>], limits: &Limits) -> Arc<[Target]> {
        let ranks = workers.iter().flat_map(|worker| (0..worker.dp_size).map(move |local| (worker, local)));
        let ranks: Vec<_> = ranks.map(|(worker, local)| (worker, local, worker.target_id(local))).collect();
        let (mut loads, mut index) = (self.loads.lock(), self.index.lock());

        let mut former: HashMap<u64, usize> = (0..).zip(&loads.slots).map(|(slot, load)| (load.id, slot)).collect();
        let kept: Vec<_> = ranks.iter().map(|(.., id)| former.remove(id)).collect();
        former.values().for_each(|slot| index.resize(*slot, 0, 0));
        let mut free: Vec<_> = former
            .into_values()
            .filter(|slot| loads.slots[*slot].inflight + loads.slots[*slot].unfetched == 0)
            .collect();

        let targets = ranks.iter().zip(kept).map(|(&(worker, local, id), kept)| {
            let slot = kept.or_else(|| free.pop()).unwrap_or_else(|| {
                loads.slots.push(Load::default());
                loads.slots.len() - 1
            });
            let load = &mut loads.slots[slot];
            if kept.is_none() {
                *load = Load { id, epoch: worker.epoch, ..Load::default() };
            } else if std::mem::replace(&mut load.epoch, worker.epoch) != worker.epoch {
                load.health = Default::default();
                index.resize(slot, 0, 0);
            }
            index.resize(slot, worker.kv_tokens, limits.prefix_blocks / ranks.len());
            Target { worker: worker.clone(), local, id, slot }
        });
        self.sticky.lock().resize(limits.sessions);
        targets.collect()
    }

    /// Opens a lease for each claim, unless one of the targets has been chosen for another request since `picks`
    /// was read. Scripts run without a lock, and this is what keeps their decisions from piling up.
    pub fn lease<const N: usize>(
        self: &Arc<Self>,
        claims: [Option<Claim>; N],
        picks: u64,
        now: Seconds,
    ) -> Option<[Option<Lease>; N]> {
        let mut loads = self.loads.lock();
        let is_as_seen = |claim: &Claim| loads.of(&claim.target).is_some_and(|load| load.last_pick <= picks);
        if !claims.iter().flatten().all(is_as_seen) {
            return None;
        }
        loads.work_clock(now);
        let mut before = None;
        Some(claims.map(|claim| {
            let source = before.replace(claim.as_ref()?.target.slot);
            Some(Lease::open(self, &mut loads, claim?, source, now))
        }))
    }

    /// Enters a prompt that this gateway or another has sent to a target.
    pub fn place(&self, target: &Target, prompt: &Prompt) {
        let mut index = self.index.lock();
        index.count_use(&prompt.blocks, prompt.tokens);
        index.insert(target.slot, &prompt.blocks);
    }

    /// Opens a lease for another gateway's request.
    pub fn mirror(self: &Arc<Self>, claim: Claim, sent: Seconds) -> Option<Lease> {
        let loads = &mut *self.loads.lock();
        let load = loads.of(&claim.target)?;
        // The engine's last figures already have it as outside load.
        if sent < load.outside.at {
            load.outside.requests = (load.outside.requests - 1.0).max(0.0);
            load.outside.tokens = (load.outside.tokens - f64::from(claim.work)).max(0.0);
        }
        Some(Lease::open(self, loads, claim, None, sent))
    }

    pub fn signal_change(&self) {
        if self.waiting.load(Ordering::Relaxed) > 0 {
            self.changed.notify_one();
        }
    }
}
