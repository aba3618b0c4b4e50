//! A running turn of a session, and what it shows about its target's cache.

use super::capacity::Probe;
use super::context::{Footprint, History};
use super::speed::Model;
use crate::clock::Seconds;

/// A turn has missed if this share of its own context had to be computed again.
const MISSED_SHARE: f64 = 0.3;
/// A first token tells a miss from a hit only if the miss would take this many times the delay.
const TELLING_DELAYS: f64 = 4.0;

pub struct Turn {
    pub footprint: Footprint,
    pub history: History,
    /// If it has come back to its target: what that will show, as far as is known yet.
    pub probe: Option<Probe>,
    /// The tokens of its own that should be cached there.
    pub expected: f64,
    pub output_tokens: u64,
}

impl Turn {
    pub fn history_at_end(&self, now: Seconds) -> History {
        History {
            turns: self.history.turns + 1,
            tokens: self.footprint.tokens().saturating_add(self.output_tokens.try_into().unwrap_or(u32::MAX)),
            output_tokens: self.history.output_tokens + self.output_tokens,
            started: self.history.started,
            ended: now,
        }
    }

    /// Judges by the time of the first token, behind `ahead` tokens of others, whether its context was still cached.
    /// False if it was not, or may not have been.
    pub fn was_cached(&mut self, latency: Seconds, ahead: f64, model: Model) -> bool {
        let Some(probe) = &mut self.probe else { return true };
        let new_tokens = f64::from(self.footprint.own_tokens) - self.expected;
        let missed = MISSED_SHARE * self.expected / model.rate;
        if let Some(delay) = model.delay.filter(|delay| missed > TELLING_DELAYS * delay) {
            probe.saw(latency < delay + (ahead + new_tokens) / model.rate + missed);
        }
        probe.is_hit
    }

    /// The engine's own word is better than any such guess.
    pub fn saw_cached_share(&mut self, share: f64) {
        if let Some(probe) = &mut self.probe {
            let cached = share * f64::from(self.footprint.tokens()) - f64::from(self.footprint.prefix_tokens);
            probe.saw(cached > (1.0 - MISSED_SHARE) * self.expected);
        }
    }
}
