//! Ejects a target when requests keep failing on it, whatever its worker's health check says, then lets it back a few
//! requests at a time.

use std::fmt;
use std::sync::Arc;

use crate::clock::Seconds;
use crate::config;

/// A returning target may have one unanswered request, then twice as many with each answer, until this many.
const FULLY_BACK: u32 = 32;
const MAX_DOUBLINGS: u32 = 6;
/// Client errors in a row that say nothing about a target.
const FREE_REFUSALS: f64 = 3.0;
/// A further one counts as an open request that fades over this time.
const REFUSAL_LIFE: Seconds = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OutlierState {
    Good,
    /// Returning, and with all the requests that it may have for now.
    HalfOpen,
    Ejected,
}

/// Why a target is ejected.
#[derive(Clone)]
pub enum Ejection {
    /// Requests have failed on it, the last in this way.
    Failures(Arc<str>),
    Stall,
    /// It has answered 429, and another target had room.
    Pause,
}

impl fmt::Display for Ejection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Failures(last) => write!(f, "requests failed on it (the last: {})", last.trim_end_matches('.')),
            Self::Stall => f.write_str("it went silent while it owed answers"),
            Self::Pause => f.write_str("it answered 429, and so gets a pause"),
        }
    }
}

#[derive(Default)]
pub struct Health {
    failures: u32,
    relapses: u32,
    ejected_until: Seconds,
    last_ejection: Option<Ejection>,
    allowance: Option<u32>,
    /// Client errors since its last answer, as of `refused_at`.
    refusals: f64,
    refused_at: Seconds,
}

impl Health {
    pub fn outlier_state(&self, now: Seconds, unanswered: u32) -> OutlierState {
        match self.allowance {
            Some(_) if now < self.ejected_until => OutlierState::Ejected,
            Some(allowance) if unanswered >= allowance => OutlierState::HalfOpen,
            _ => OutlierState::Good,
        }
    }

    /// Why it is ejected, if it is.
    pub fn ejection(&self, now: Seconds) -> Option<Ejection> {
        self.last_ejection.as_ref().filter(|_| self.outlier_state(now, 0) == OutlierState::Ejected).cloned()
    }

    /// Load that is imputed to a target which refuses everything at once, and would otherwise look idle.
    pub fn penalty(&self, now: Seconds) -> f64 {
        if self.refusals <= FREE_REFUSALS { 0.0 } else { (self.refusals_at(now) - FREE_REFUSALS).max(0.0) }
    }

    pub fn refused(&mut self, now: Seconds) {
        self.refusals = self.refusals_at(now) + 1.0;
        self.refused_at = now;
    }

    pub fn rest(&mut self, until: Seconds) {
        self.set_aside(until, Ejection::Pause);
    }

    fn set_aside(&mut self, until: Seconds, cause: Ejection) {
        if until > self.ejected_until {
            self.ejected_until = until;
            self.last_ejection = Some(cause);
        }
        self.allowance = Some(1);
    }

    pub fn answered(&mut self) {
        self.allowance = self.allowance.map(|allowance| allowance * 2).filter(|allowance| *allowance < FULLY_BACK);
        self.refusals = 0.0;
    }

    pub fn completed(&mut self) {
        self.failures = 0;
        if self.allowance.is_none() {
            self.relapses = 0;
        }
    }

    /// Counts a failure, and gives the state that it puts the target in, if that is new.
    pub fn failed(&mut self, now: Seconds, rules: &config::Health, detail: &str) -> Option<OutlierState> {
        self.failures = self.failures.saturating_add(1);
        let is_due = self.allowance.is_some() || self.failures >= rules.eject_after.get();
        if is_due { self.eject(now, rules, Ejection::Failures(detail.into())) } else { None }
    }

    pub fn eject(&mut self, now: Seconds, rules: &config::Health, cause: Ejection) -> Option<OutlierState> {
        if self.outlier_state(now, 0) == OutlierState::Ejected {
            return None;
        }
        self.set_aside(now + rules.eject_for.as_seconds() * f64::from(1 << self.relapses), cause);
        self.relapses = MAX_DOUBLINGS.min(self.relapses + 1);
        Some(OutlierState::Ejected)
    }

    fn refusals_at(&self, now: Seconds) -> f64 {
        self.refusals * ((self.refused_at - now).min(0.0) / REFUSAL_LIFE).exp()
    }
}
