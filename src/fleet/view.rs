//! What the rest of the gateway asks of a fleet, and tells it.

use super::{Fleet, Mark, OutlierState, Outside, Reading, Target, Totals};
use crate::clock::Seconds;

/// One target's load at one instant.
pub struct TargetLoad {
    /// Requests from this gateway.
    pub own: u32,
    /// Requests from its replicas.
    pub mirrored: u32,
    /// Requests from anyone else, or `None` until the worker has been asked.
    pub outside: Option<f64>,
    /// Decode legs that may still fetch their cache from it.
    pub unfetched: u32,
    pub queued_tokens: f64,
    pub kv_usage: f64,
    pub prefill_rate: f64,
    pub outlier_state: OutlierState,
    pub totals: Totals,
}

/// Whether a request that has had no answer should go on waiting for its target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    Alive,
    /// It has been silent for far longer than its work explains. Another target is the better bet, if there is one.
    Stalled,
    /// Its worker is out of reach, so no answer will come.
    Dead,
}

impl Fleet {
    pub fn load(&self, target: &Target, now: Seconds) -> TargetLoad {
        let loads = self.loads.lock();
        let load = &loads.slots[target.slot];
        TargetLoad {
            own: load.inflight - load.mirrored,
            mirrored: load.mirrored,
            outside: (load.outside.at > 0.0).then_some(load.outside.requests),
            unfetched: load.unfetched,
            queued_tokens: loads.queued_tokens(load, now),
            kv_usage: load.reading.kv_usage,
            prefill_rate: loads.rate(load),
            outlier_state: load.outlier_state(now),
            totals: load.totals,
        }
    }

    /// To be taken just before the engine is asked for its load.
    pub fn mark(&self, target: &Target) -> Mark {
        self.loads.lock().slots[target.slot].mark()
    }

    /// Takes in the engine's figures. With none, outside load lapses.
    pub fn reconcile(&self, target: &Target, before: Mark, reading: Option<Reading>, now: Seconds) {
        match (self.loads.lock().of(target), reading) {
            (Some(load), Some(reading)) => load.reconcile(before, reading, now),
            (Some(load), None) => {
                (load.reading, load.outside) = (Reading::default(), Outside { at: now, ..Outside::default() });
            }
            (None, _) => {}
        }
    }

    /// When the target last gave this gateway a token or an answer.
    pub fn last_answer(&self, target: &Target) -> Option<Seconds> {
        self.loads.lock().of(target)?.last_answer
    }

    /// For a request that was sent at `sent` and has had no answer. To be asked about once a second.
    pub fn liveness(&self, _target: &Target, _sent: Seconds, _now: Seconds) -> Liveness {
        Liveness::Alive
    }

    /// The target's worker is out of reach, so the requests that were sent to it before `now` will get no answer.
    pub fn declare_dead(&self, _target: &Target, _now: Seconds) {}

    /// Gives the target no work before `until`, unless there is no other. It is not counted as a failure.
    pub fn rest(&self, target: &Target, until: Seconds) {
        if let Some(load) = self.loads.lock().of(target) {
            load.health.rest(until);
        }
    }

    pub fn prefix_blocks(&self) -> usize {
        self.index.lock().entries()
    }

    /// Takes the engine's word that a rank holds these blocks.
    pub fn confirm(&self, slot: usize, blocks: &[u64]) {
        for hashes in blocks.chunks(256) {
            let mut index = self.index.lock();
            hashes.iter().for_each(|hash| index.confirm(slot, *hash));
        }
    }

    /// Withdraws that word. A block stays as a guess if it was one too, unless the engine has `evicted` it.
    pub fn unconfirm(&self, slot: usize, blocks: &[u64], evicted: bool) {
        for hashes in blocks.chunks(256) {
            let mut index = self.index.lock();
            hashes.iter().for_each(|hash| index.unconfirm(slot, *hash, evicted));
        }
    }

    /// Drops every guess at what a rank has cached.
    pub fn forget_prefixes(&self, slot: usize) {
        self.index.lock().forget(slot);
    }
}
