//! What an engine's own figures add to our counts: other clients' load, and a queue that does not move.

use std::cmp::Ordering;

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
    /// Our prefill in the queue of such an engine.
    pub waiting_tokens: f64,
    /// Our requests that it did not count, since they were still on their way or past their last step.
    pub unseen: f64,
    pub slots: Slots,
    ended: f64,
}

/// Learns the cap on an engine's running requests: the most that it has run, if others have had to wait at just that count.
#[derive(Clone, Copy, Default)]
pub struct Slots {
    most_running: f64,
    times_full: u32,
}

impl Slots {
    pub fn limit(self) -> Option<f64> {
        (self.times_full >= 2 && self.most_running > 1.0).then_some(self.most_running)
    }

    fn after(self, reading: Reading) -> Self {
        let is_full = u32::from(reading.waiting > 0.0);
        match reading.running.total_cmp(&self.most_running) {
            Ordering::Greater => Self { most_running: reading.running, times_full: is_full },
            Ordering::Equal => Self { times_full: self.times_full.saturating_add(is_full), ..self },
            Ordering::Less => self,
        }
    }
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
        let all_waiting = reading.waiting_tokens.unwrap_or(reading.waiting * after.usual_work());
        let waiting_tokens = if is_full { (all_waiting - outside_tokens).max(0.0) } else { 0.0 };
        let unseen = (ours - reading.running - reading.waiting).max(0.0);
        let window = is_full.then(|| unseen + reading.running + reading.running.max(2.0 * admitted).max(1.0));
        Self {
            reading,
            at: Some(now),
            outside_requests,
            outside_tokens,
            window,
            waiting_tokens,
            unseen,
            slots: self.slots.after(reading),
            ended: after.ended(),
        }
    }

    /// What is left of `tokens` that were queued when the engine was asked, at `rate` tokens a second.
    pub fn left_of(&self, tokens: f64, now: Seconds, rate: f64) -> f64 {
        (tokens - rate * (now - self.at.unwrap_or(now)).max(0.0)).max(0.0)
    }

    /// A replica's request turns out to have been counted as outside load.
    pub fn disown(&mut self, sent: Seconds, work: f64) {
        if self.at.is_some_and(|at| sent < at) {
            self.outside_requests = (self.outside_requests - 1.0).max(0.0);
            self.outside_tokens = (self.outside_tokens - work).max(0.0);
        }
    }
}
