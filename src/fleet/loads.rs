//! The loads of one pool, by slot, and what they have in common.

use super::health::Ejection;
use super::liveness::Slowest;
use super::load::{Facts, Load};
use super::pace::PoolPace;
use super::sessions::Sessions;
use super::speed::PoolSpeed;
use super::tenants::Tenants;
use super::worker::Target;
use crate::clock::Seconds;
use crate::config;

#[derive(Default)]
pub struct Loads {
    pub slots: Vec<Load>,
    /// Counts placements, so that a decision can tell whether its target was taken meanwhile.
    pub picks: u64,
    /// Counts the times that load was given back.
    pub releases: u64,
    pub speed: PoolSpeed,
    pub pace: PoolPace,
    /// The mean time from one answer to the next on a target that is full.
    pub turnover: Seconds,
    pub sessions: Sessions,
    pub slowest: Slowest,
    pub rules: config::Health,
    /// The latest time seen, for a lease that is dropped without one.
    pub now: Seconds,
    work_clock: f64,
    /// The work clock when the latest request arrived.
    pub last_arrival: Option<f64>,
    pub tenants: Tenants,
    /// How long another gateway's choice takes to be heard of.
    pub replica_lag: Seconds,
}

impl Loads {
    /// `None` if the target has left the pool, and its slot has gone to another.
    pub fn of(&mut self, target: &Target) -> Option<&mut Load> {
        Some(&mut self.slots[target.slot]).filter(|load| load.id == target.id)
    }

    pub fn facts(&self, slot: usize, now: Seconds) -> Facts<'_> {
        Facts { load: &self.slots[slot], pool: &self.speed, pool_pace: &self.pace, slot, turnover: self.turnover, now }
    }

    pub fn note_release(&mut self, slot: usize) {
        self.releases += 1;
        self.slots[slot].last_release = self.releases;
    }

    /// The tokens that a typical target could have prefilled since the start: time, in a unit that suits any engine.
    pub fn work_clock(&mut self, now: Seconds) -> f64 {
        self.work_clock += self.speed.model().rate * (now - self.now).max(0.0);
        self.now = self.now.max(now);
        self.work_clock
    }

    /// Ejects a target that has stalled.
    pub fn look_for_stall(&mut self, target: &Target, now: Seconds) {
        let load = &mut self.slots[target.slot];
        let reports_progress = load.reported.reading.progress.is_some();
        if load.id == target.id && load.watchdog.finds_stall(&self.slowest, reports_progress, now) {
            load.totals.failures += 1;
            if load.health.eject(now, &self.rules, Ejection::Stall).is_some() {
                load.totals.ejections += 1;
                log::warn!("{} rank {} has stalled, and is set aside for now", target.worker.url(), target.rank());
            }
        }
    }
}
