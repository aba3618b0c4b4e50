//! Sets a target aside when requests keep failing on it, whatever its worker's health check says, then lets it back
//! a few requests at a time.

use crate::clock::Seconds;
use crate::config;

/// A returning target may have one unanswered request, then twice as many with each answer, until this many.
const FULLY_BACK: u32 = 32;
const MAX_DOUBLINGS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OutlierState {
    Good,
    /// Returning, and with all the requests that it may have for now.
    HalfOpen,
    Ejected,
}

#[derive(Default)]
pub struct Health {
    failures: u32,
    relapses: u32,
    ejected_until: Seconds,
    allowance: Option<u32>,
}

impl Health {
    pub fn outlier_state(&self, now: Seconds, unanswered: u32) -> OutlierState {
        match self.allowance {
            Some(_) if now < self.ejected_until => OutlierState::Ejected,
            Some(allowance) if unanswered >= allowance => OutlierState::HalfOpen,
            _ => OutlierState::Good,
        }
    }

    pub fn rest(&mut self, until: Seconds) {
        (self.ejected_until, self.allowance) = (self.ejected_until.max(until), Some(1));
    }

    pub fn answered(&mut self) {
        self.allowance = self.allowance.map(|allowance| allowance * 2).filter(|allowance| *allowance < FULLY_BACK);
    }

    pub fn completed(&mut self) {
        self.failures = 0;
        if self.allowance.is_none() {
            self.relapses = 0;
        }
    }

    /// Says whether this failure ejects the target.
    pub fn failed(&mut self, now: Seconds, rules: &config::Health) -> bool {
        self.failures = self.failures.saturating_add(1);
        let already_out = self.outlier_state(now, 0) == OutlierState::Ejected;
        if already_out || (self.allowance.is_none() && self.failures < rules.eject_after.get()) {
            return false;
        }
        self.ejected_until = now + rules.eject_for.as_seconds() * f64::from(1 << self.relapses);
        self.relapses = MAX_DOUBLINGS.min(self.relapses + 1);
        self.allowance = Some(1);
        true
    }
}
