//! Watches a resumable stream's worker for what its connection does not show: a lost host, or a drain's deadline.

use std::sync::Arc;

use crate::clock::{self, Seconds};
use crate::control::Gateway;
use crate::fleet::{Liveness, Target};

const INTERVAL: Seconds = 0.5;

pub enum Sighting {
    Dead,
    /// Its drain's deadline has passed, and another worker could take the stream.
    Drained,
}

pub struct Lookout {
    gateway: Arc<Gateway>,
    pool: Arc<str>,
    since: Seconds,
    looked: Seconds,
    /// When the worker began to drain, at the earliest, and how long it may take.
    drain: Option<(Seconds, Seconds)>,
    /// False once a move has failed, after which the stream stays for as long as its worker does.
    pub follows_drain: bool,
}

impl Lookout {
    pub fn new(gateway: Arc<Gateway>, pool: Arc<str>) -> Self {
        let now = clock::now();
        Self { gateway, pool, since: now, looked: now, drain: None, follows_drain: true }
    }

    pub fn due(&self) -> Seconds {
        self.looked + INTERVAL
    }

    pub fn look(&mut self, target: &Target, now: Seconds) -> Option<Sighting> {
        let earlier = std::mem::replace(&mut self.looked, now);
        let snapshot = self.gateway.snapshot.load();
        let pool = &snapshot.pool(&self.pool)?.pool;
        if pool.state.fleet.liveness(target, self.since, now) == Liveness::Dead {
            return Some(Sighting::Dead);
        }
        // A worker that has left the pool keeps its deadline.
        if let Some(rank) = pool.targets_of(target.worker.url()).first() {
            let within = rank.worker.config.drain_within.filter(|_| rank.worker.config.drain);
            let began = self.drain.map_or(earlier, |(began, _)| began);
            self.drain = within.map(|within| (began, within.as_seconds()));
        }
        let is_due = self.drain.is_some_and(|(began, within)| now >= began + within);
        (self.follows_drain && is_due && pool.can_serve()).then_some(Sighting::Drained)
    }
}
