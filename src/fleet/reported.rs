//! What an engine's own figures add to our counts: other clients' load, and a queue that does not move.

use crate::clock::Seconds;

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

/// Our counts for one target at one instant.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub(super) inflight: u32,
    pub(super) backlog: f64,
    pub(super) last_pick: u64,
    /// Requests, and their prefill, since the start.
    pub(super) opened: u64,
    pub(super) work: f64,
}

impl Mark {
    /// The prefill of an average request.
    pub(super) fn usual_work(&self) -> f64 {
        if self.opened == 0 { 1024.0 } else { self.work / self.opened as f64 }
    }

    fn ended(&self) -> f64 {
        self.opened as f64 - f64::from(self.inflight)
    }
}

#[derive(Default)]
pub struct Reported {
    pub reading: Reading,
    /// When the worker was last asked.
    pub at: Option<Seconds>,
    /// The requests that neither this gateway nor its replicas sent, and their prefill.
    pub outside_requests: f64,
    pub outside_tokens: f64,
    /// While the engine keeps requests waiting: as many as it needs to stay full until it is next asked.
    pub window: Option<f64>,
    ended: f64,
}

impl Reported {
    pub fn none(now: Seconds) -> Self {
        Self { at: Some(now), ..Self::default() }
    }

    /// Takes as outside load only what cannot be ours, whenever between `before` and `after` the engine counted.
    pub fn next(&self, reading: Reading, before: Mark, after: Mark, now: Seconds) -> Self {
        let ours = f64::from(before.inflight) + after.opened.saturating_sub(before.opened) as f64;
        let outside_requests = (reading.running + reading.waiting - ours).max(0.0);
        let outside_tokens = match reading.waiting_tokens {
            Some(_) if outside_requests == 0.0 => 0.0,
            Some(tokens) => (tokens - before.backlog - (after.work - before.work)).max(0.0),
            None => outside_requests.min(reading.waiting) * after.usual_work(),
        };
        // One reading with a queue may have caught a burst that is gone a moment later.
        let is_full = reading.waiting > 0.0 && self.reading.waiting > 0.0;
        let admitted = reading.running - self.reading.running + after.ended() - self.ended;
        let unseen = (ours - reading.running - reading.waiting).max(0.0);
        let window = is_full.then(|| unseen + reading.running + reading.running.max(2.0 * admitted).max(1.0));
        Self { reading, at: Some(now), outside_requests, outside_tokens, window, ended: after.ended() }
    }

    /// The outside prefill that is left, at `rate` tokens a second.
    pub fn outside_backlog(&self, now: Seconds, rate: f64) -> f64 {
        (self.outside_tokens - rate * (now - self.at.unwrap_or(now)).max(0.0)).max(0.0)
    }

    /// A replica's request turns out to have been counted as outside load.
    pub fn disown(&mut self, sent: Seconds, work: f64) {
        if self.at.is_some_and(|at| sent < at) {
            self.outside_requests = (self.outside_requests - 1.0).max(0.0);
            self.outside_tokens = (self.outside_tokens - work).max(0.0);
        }
    }
}
