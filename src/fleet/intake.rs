//! The fewest requests that keep a full engine full. Any more would only wait in its queue, where shares count for nothing.

use super::reported::Reported;

/// A full engine needs this many requests beyond those that it runs, and at least this share of them.
const SPARE_REQUESTS: f64 = 2.0;
const SPARE_SHARE: f64 = 0.125;
/// It also needs as many as end in this many of its steps.
const SPARE_STEPS: f64 = 2.0;
/// The spare doubles whenever the engine's queue is found empty, and shrinks by this factor whenever it is not.
const SHRINK: f64 = 0.8;
/// An engine whose queue is found empty so often in a row is no longer full.
const EMPTY_CHECKS: u32 = 4;

#[derive(Default)]
pub struct Intake {
    /// `None` unless the engine has shown that it can run no more.
    limit: Option<f64>,
    /// The spare, as a multiple of the least.
    boost: f64,
    empty_checks: u32,
}

impl Intake {
    pub fn is_reached(&self, inflight: u32) -> bool {
        self.limit.is_some_and(|limit| f64::from(inflight) >= limit)
    }

    /// Takes in a health check. `usual_output` is the length of an answer, which takes a step for each token.
    pub fn update(&mut self, reported: &Reported, usual_output: Option<f64>) {
        let running = reported.reading.running;
        let has_queue = reported.reading.waiting > 0.0;
        let is_at_cap = has_queue && reported.slots.limit() == Some(running);
        let is_full = self.limit.is_some() || is_at_cap || reported.window.is_some();
        self.empty_checks = if has_queue { 0 } else { self.empty_checks + 1 };
        // Where others fill its queue, holding back would only give way to them.
        if !is_full || self.empty_checks == EMPTY_CHECKS || reported.outside_tokens > 0.0 {
            *self = Self::default();
            return;
        }
        self.boost = (self.boost * if has_queue { SHRINK } else { 2.0 }).max(1.0);
        let ending_share = usual_output.map_or(0.0, |tokens| SPARE_STEPS / tokens.max(1.0));
        let spare = self.boost * (SPARE_REQUESTS + running * ending_share.max(SPARE_SHARE));
        let limit = reported.unseen + running + spare;
        self.limit = Some(if has_queue { limit } else { limit.max(self.limit.unwrap_or(0.0)) });
    }
}
