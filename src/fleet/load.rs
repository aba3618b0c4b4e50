//! What each target is doing: our own counts, plus what its engine reports beyond them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Target;
use super::backlog::Backlog;
use super::health::{Health, OutlierState};
use super::speed::{ASSUMED_RATE, Speed};
use crate::clock::Seconds;

/// The loads of one pool, by slot.
#[derive(Default)]
pub struct Loads {
    pub slots: Vec<Load>,
    /// Counts placements, so that a decision can tell whether its target was taken meanwhile.
    pub picks: u64,
    /// Counts the times that load was given back.
    pub releases: u64,
    /// The whole pool's, for a target that has taught us nothing yet.
    pub(super) speed: Speed,
    /// The latest time seen, for a lease that is dropped without one.
    pub(super) now: Seconds,
    work_clock: f64,
    /// The work clock when the latest request arrived.
    pub last_arrival: Option<f64>,
    /// Open requests.
    pub by_tenant: HashMap<Arc<str>, u32>,
}

#[derive(Default)]
pub struct Load {
    pub id: u64,
    pub(super) epoch: u32,
    /// Requests from this gateway and its replicas.
    pub inflight: u32,
    /// Their prompts' tokens.
    pub active_tokens: f64,
    /// Those of them that are the replicas'.
    pub mirrored: u32,
    /// This gateway's place among its replicas for it, by which those that decide at one instant keep apart.
    pub turn: u32,
    /// This gateway's that have had no byte yet.
    pub(super) unanswered: u32,
    /// Decode legs that have had no byte yet, and so may still fetch their cache from it.
    pub unfetched: u32,
    /// All that there have been.
    pub(super) opened: u64,
    /// The work of the requests that the current pass over the queue has held for it.
    pub held_tokens: f64,
    /// The value of `picks` when it was last chosen.
    pub last_pick: u64,
    /// The value of `releases` when it last had load given back.
    pub last_release: u64,
    pub reading: Reading,
    pub outside: Outside,
    pub totals: Totals,
    pub backlog: Backlog,
    pub(super) speed: Speed,
    pub(super) health: Health,
    /// When it last gave a token or an answer.
    pub(super) last_answer: Option<Seconds>,
}

/// One rank's load as its engine reports it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub running: f64,
    pub waiting: f64,
    pub waiting_tokens: Option<f64>,
    pub kv_usage: f64,
    /// Any figure that changes while the rank does work, such as a count of tokens.
    pub progress: Option<f64>,
}

/// Load that neither this gateway nor its replicas sent.
#[derive(Clone, Copy, Default)]
pub struct Outside {
    pub requests: f64,
    pub tokens: f64,
    pub at: Seconds,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub failures: u64,
    pub ejections: u64,
    /// By our estimate.
    pub prompt_tokens: u64,
    /// Those of them that the prefix index expected to be cached.
    pub predicted_cached_tokens: u64,
    /// By the engine's count, in the answers that say how many were cached.
    pub reported_tokens: u64,
    pub reported_cached_tokens: u64,
    /// Prefill work sent.
    #[serde(skip)]
    pub(super) work: f64,
}

/// Our counts just before the engine is asked for its own.
#[derive(Clone, Copy)]
pub struct Mark {
    inflight: u32,
    backlog: f64,
    last_pick: u64,
    opened: u64,
    work: f64,
}

impl Load {
    pub fn outlier_state(&self, now: Seconds) -> OutlierState {
        self.health.outlier_state(now, self.unanswered)
    }

    pub fn requests(&self) -> f64 {
        f64::from(self.inflight) + self.outside.requests
    }

    pub fn mark(&self) -> Mark {
        let Self { inflight, last_pick, opened, .. } = *self;
        Mark { inflight, backlog: self.backlog.total(), last_pick, opened, work: self.totals.work }
    }

    /// Takes as outside load only what cannot be ours, whenever between `before` and now the engine counted.
    pub fn reconcile(&mut self, before: Mark, reading: Reading, now: Seconds) {
        let ours = f64::from(before.inflight) + self.opened.saturating_sub(before.opened) as f64;
        let requests = (reading.running + reading.waiting - ours).max(0.0);
        let usual_work = if self.opened == 0 { 1024.0 } else { self.totals.work / self.opened as f64 };
        let tokens = match reading.waiting_tokens {
            Some(_) if requests == 0.0 => 0.0,
            Some(tokens) => (tokens - before.backlog - (self.totals.work - before.work)).max(0.0),
            None => requests.min(reading.waiting) * usual_work,
        };
        if reading.waiting == 0.0 {
            self.backlog.nothing_waited_at(before.last_pick, now);
        }
        (self.reading, self.outside) = (reading, Outside { requests, tokens, at: now });
    }
}

impl Loads {
    /// `None` if the target has left the pool, and its slot has gone to another.
    pub fn of(&mut self, target: &Target) -> Option<&mut Load> {
        Some(&mut self.slots[target.slot]).filter(|load| load.id == target.id)
    }

    pub(super) fn note_release(&mut self, slot: usize) {
        self.releases += 1;
        self.slots[slot].last_release = self.releases;
    }

    /// Prompt tokens a second for a typical target.
    pub fn typical_rate(&self) -> f64 {
        self.speed.rate().unwrap_or(ASSUMED_RATE)
    }

    pub fn rate(&self, load: &Load) -> f64 {
        load.speed.rate().unwrap_or_else(|| self.typical_rate())
    }

    /// Prefill that the target has still to do.
    pub fn queued_tokens(&self, load: &Load, now: Seconds) -> f64 {
        let rate = self.rate(load);
        load.backlog.remaining(now, rate) + (load.outside.tokens - rate * (now - load.outside.at).max(0.0)).max(0.0)
    }

    /// The tokens that a typical target could have prefilled since the start: time, in a unit that suits any engine.
    pub fn work_clock(&mut self, now: Seconds) -> f64 {
        self.work_clock += self.typical_rate() * (now - self.now).max(0.0);
        self.now = self.now.max(now);
        self.work_clock
    }

    pub fn tenant_inflight(&self, tenant: &str) -> u32 {
        self.by_tenant.get(tenant).copied().unwrap_or(0)
    }
}
