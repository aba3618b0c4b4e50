//! What prefill costs on a target: by its own first tokens, or else by its pool's.

use super::curve::{Curve, Fit, Sample};
use crate::clock::Seconds;

/// Until something is learned: a mid-sized model on one recent GPU. Nothing is held on its word.
const ASSUMED_RATE: f64 = 10_000.0;
/// While no work is seen to wait, targets are taken to be able to do this many times what they are given.
const HEADROOM: f64 = 1.5;
/// A sample's weight after one more.
const KEPT_PER_SAMPLE: f64 = 0.98;

#[derive(Clone, Copy)]
pub struct Model {
    /// Prompt tokens a second.
    pub rate: f64,
    /// The rate to try while the engine is saturated, which is never lower.
    pub probe_rate: f64,
    /// The latency that uses no GPU, or `None` while nothing shows that work has to wait there.
    pub delay: Option<Seconds>,
}

#[derive(Default)]
pub struct PoolSpeed {
    curve: Curve,
    /// The most tokens a second that any recent answer has proved.
    proven_rate: f64,
    /// The prefill of recent answers for each target, the time over which they came, and when the last did.
    tokens: f64,
    seconds: Seconds,
    at: Seconds,
}

#[derive(Default)]
pub struct Speed {
    curve: Curve,
}

impl PoolSpeed {
    pub fn model(&self) -> Model {
        self.model_of(self.curve.fit())
    }

    /// A rate that the pool is known to reach.
    pub fn proven_rate(&self) -> Option<f64> {
        (self.proven_rate > 0.0).then_some(self.proven_rate)
    }

    /// The best guess at the rate, with no allowance for what has not been seen. `hint` counts only while there is no fit.
    pub fn likely_rate(&self, hint: Option<f64>) -> f64 {
        let guess = hint.unwrap_or(ASSUMED_RATE).max(self.proven_rate);
        self.curve.fit().and_then(|fit| fit.rate).unwrap_or(guess)
    }

    /// An answer has begun, streamed or whole.
    pub fn saw_prefill(&mut self, work: f64, latency: Seconds, targets: usize, now: Seconds) {
        if latency > 0.0 {
            self.proven_rate = (work / latency).max(0.999 * self.proven_rate);
        }
        let gap = if self.at > 0.0 { now - self.at } else { latency };
        self.tokens = KEPT_PER_SAMPLE * self.tokens + work / targets as f64;
        self.seconds = KEPT_PER_SAMPLE * self.seconds + gap.max(0.0);
        self.at = now;
    }

    fn model_of(&self, fit: Option<Fit>) -> Model {
        match fit {
            Some(Fit { rate: Some(rate), probe_rate, delay }) => {
                Model { rate, probe_rate: probe_rate.max(rate), delay: Some(delay) }
            }
            _ => {
                let given = self.tokens / self.seconds.max(0.001);
                let rate = ASSUMED_RATE.max(self.proven_rate).max(HEADROOM * given);
                Model { rate, probe_rate: rate, delay: None }
            }
        }
    }
}

impl Speed {
    pub fn model(&self, pool: &PoolSpeed) -> Model {
        pool.model_of(self.curve.fit().or(pool.curve.fit()))
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.curve.samples()
    }

    /// `has_queue` says that the engine keeps requests waiting. Their latency must not then pass for a longer delay.
    pub fn saw_first_token(&mut self, sample: Sample, has_queue: bool, pool: &mut PoolSpeed, targets: usize) {
        let known = self.curve.fit().filter(|_| has_queue);
        self.curve.add(sample, 1);
        if let Some(known) = known {
            self.curve.cap_delay(known.delay);
        }
        pool.curve.add(sample, targets);
    }
}
