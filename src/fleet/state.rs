//! The fleet itself, and how targets join and leave it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwapOption;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::event::{FleetEvent, Observer};
use super::load::Load;
use super::loads::Loads;
use super::prefix::PrefixIndex;
use super::worker::{Target, Worker};
use crate::config::{Health, Limits};

/// Each lock is held for microseconds, never across a scan, a hash or a script.
pub struct Fleet {
    pub(super) loads: Mutex<Loads>,
    pub(super) index: Mutex<PrefixIndex>,
    /// From a session's hash to its target's id.
    pub(super) sticky: Mutex<LruCache<u64, u64>>,
    /// Targets whose cache events are coming in.
    pub live_feeds: AtomicUsize,
    observer: ArcSwapOption<Observer>,
    is_watched: AtomicBool,
    signals: AtomicU64,
    changed: Notify,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            loads: Mutex::default(),
            index: Mutex::default(),
            sticky: Mutex::new(LruCache::unbounded()),
            live_feeds: AtomicUsize::new(0),
            observer: ArcSwapOption::empty(),
            is_watched: AtomicBool::new(false),
            signals: AtomicU64::new(0),
            changed: Notify::new(),
        }
    }
}

impl Fleet {
    /// Gives each rank of `workers` a slot: the one that it had, or else one whose last request has ended.
    pub fn enrol(&self, workers: &[Arc<Worker>], limits: &Limits, rules: Health) -> Arc<[Target]> {
        let ranks = workers.iter().flat_map(|worker| (0..worker.dp_size).map(move |local| (worker, local)));
        let ranks: Vec<_> = ranks.map(|(worker, local)| (worker, local, worker.target_id(local))).collect();
        let mut loads = self.loads.lock();
        let mut index = self.index.lock();
        loads.rules = rules;
        let now = loads.now;

        let mut former: HashMap<u64, usize> = (0..).zip(&loads.slots).map(|(slot, load)| (load.id, slot)).collect();
        let kept: Vec<_> = ranks.iter().map(|(.., id)| former.remove(id)).collect();
        let mut free = Vec::new();
        for slot in former.into_values() {
            index.forget(slot);
            index.resize(slot, 0, 0);
            if loads.slots[slot].inflight + loads.slots[slot].unfetched == 0 {
                free.push(slot);
            }
        }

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
                load.speed = Default::default();
                load.pace = Default::default();
                load.residents.expire(now, 0.0);
                load.watchdog.saw_life(now);
                index.forget(slot);
            }
            load.kv_tokens = worker.kv_tokens.max(1) as f64;
            index.resize(slot, worker.kv_tokens, limits.prefix_blocks / ranks.len());
            Target { worker: worker.clone(), local, id, slot }
        });
        self.sticky.lock().resize(limits.sessions);
        targets.collect()
    }

    pub fn observe(&self, observer: Option<Observer>) {
        self.observer.store(observer.map(Arc::new));
    }

    pub(super) fn emit(&self, event: FleetEvent) {
        if let Some(observer) = &*self.observer.load() {
            observer(event);
        }
    }

    /// While the fleet is not watched, giving load back signals nothing, and so costs nothing.
    pub fn set_watched(&self, is_watched: bool) {
        self.is_watched.store(is_watched, Ordering::Relaxed);
    }

    pub fn signal_change(&self) {
        self.changed.notify_one();
    }

    pub(super) fn signal_release(&self) {
        if self.is_watched.load(Ordering::Relaxed) {
            self.signals.fetch_add(1, Ordering::Relaxed);
            self.signal_change();
        }
    }

    /// While the fleet is watched, this grows with each request that is placed, and each release or report of load.
    pub fn changes(&self) -> u64 {
        self.signals.load(Ordering::Relaxed) + self.loads.lock().picks
    }

    /// Ends at the next signal, or at once if there has been one since the last call.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}
