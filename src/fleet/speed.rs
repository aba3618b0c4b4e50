//! How fast a target is: what its own first tokens have shown, and how its answers compare with its pool's.

use super::curve::{Curve, Fit, Sample};
use crate::clock::Seconds;

/// Until something is learned: a mid-sized model on one recent GPU. Nothing is held on its word.
const ASSUMED_RATE: f64 = 10_000.0;
/// The weight of one answer in a target's comparison with its pool.
const GAIN: f64 = 0.1;
/// One answer counts as at most this many times slower or faster than usual.
const MAX_RATIO: f64 = 10.0;
/// A difference is taken for chance or for a passing load below this many standard errors, or this logarithm of a ratio.
/// From twice that, it is believed in full.
const CONFIDENCE: f64 = 2.5;
const LEAST_LOG_RATIO: f64 = 0.25;
/// A target's standing fades once its pool has had this many answers for each target and none from it.
const MEMORY_ANSWERS: f64 = 64.0;
/// A whole answer's fixed costs, in output tokens.
const OVERHEAD_TOKENS: f64 = 8.0;

/// What prefill is taken to cost on one target.
#[derive(Clone, Copy)]
pub struct Model {
    /// Prompt tokens a second.
    pub rate: f64,
    /// The latency that uses no GPU, or `None` while nothing shows that work has to wait there.
    pub delay: Option<Seconds>,
}

#[derive(Default)]
pub struct PoolSpeed {
    curve: Curve,
    /// The most tokens a second that any recent first token has proved.
    proven_rate: f64,
    /// The mean logarithm of the seconds that whole answers take for each token.
    log_pace: Option<f64>,
    /// The mean squared logarithm by which answers stray from what their targets lead us to expect.
    variance: f64,
    /// Answers for each target, as a clock by which old standings fade.
    rounds: f64,
}

#[derive(Default)]
pub struct Speed {
    curve: Curve,
    /// The mean logarithm of its answers' times over the pool's usual ones.
    log_slowness: f64,
    /// Its speed against the pool's, less what chance explains, as a difference from 1.
    advantage: f64,
    /// The pool's `rounds` at its last answer.
    round: f64,
}

impl PoolSpeed {
    pub fn model(&self) -> Model {
        self.model_of(self.curve.fit())
    }

    /// A rate that the pool is known to reach.
    pub fn proven_rate(&self) -> Option<f64> {
        (self.proven_rate > 0.0).then_some(self.proven_rate)
    }

    fn model_of(&self, fit: Option<Fit>) -> Model {
        match fit {
            Some(Fit { rate: Some(rate), delay, .. }) => Model { rate, delay: Some(delay) },
            _ => Model { rate: self.proven_rate.max(ASSUMED_RATE), delay: None },
        }
    }
}

impl Speed {
    pub fn model(&self, pool: &PoolSpeed) -> Model {
        pool.model_of(self.curve.fit().or(pool.curve.fit()))
    }

    /// 1 for a target like the rest of its pool, and 0.5 for one whose answers take twice as long.
    pub fn relative(&self, pool: &PoolSpeed) -> f64 {
        let age = (pool.rounds - self.round) / MEMORY_ANSWERS;
        1.0 + self.advantage / (1.0 + age * age)
    }

    pub fn saw_first_token(&mut self, sample: Sample, pool: &mut PoolSpeed, targets: usize) {
        if let Some(fit) = pool.curve.fit() {
            self.compare(sample.latency / fit.usual_latency(sample.tokens.into()), pool, targets);
        }
        let proven = f64::from(sample.work) / sample.latency;
        if proven.is_finite() {
            pool.proven_rate = proven.max(0.999 * pool.proven_rate);
        }
        self.curve.add(sample);
        pool.curve.add(sample);
    }

    pub fn saw_whole_answer(&mut self, latency: Seconds, output_tokens: u64, pool: &mut PoolSpeed, targets: usize) {
        let log_pace = (latency / (output_tokens as f64 + OVERHEAD_TOKENS)).ln();
        if log_pace.is_finite() {
            let usual = pool.log_pace.get_or_insert(log_pace);
            let excess = log_pace - *usual;
            *usual += excess * GAIN / targets as f64;
            self.compare(excess.exp(), pool, targets);
        }
    }

    /// Takes in an answer that took `ratio` times as long as usual.
    fn compare(&mut self, ratio: f64, pool: &mut PoolSpeed, targets: usize) {
        if ratio.is_nan() {
            return;
        }
        let surprise = ratio.clamp(1.0 / MAX_RATIO, MAX_RATIO).ln() - self.log_slowness;
        self.log_slowness += GAIN * surprise;
        pool.variance += GAIN / 4.0 * (surprise * surprise - pool.variance);
        pool.rounds += 1.0 / targets as f64;
        self.round = pool.rounds;

        let chance = (CONFIDENCE * (pool.variance * GAIN / 2.0).sqrt()).max(LEAST_LOG_RATIO);
        let belief = (self.log_slowness.abs() / chance - 1.0).clamp(0.0, 1.0);
        self.advantage = (-belief * self.log_slowness).exp() - 1.0;
    }
}
