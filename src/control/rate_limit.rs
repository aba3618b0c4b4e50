//! A token bucket, for probes that clients' requests can set off.

use crate::clock::Seconds;

/// The tokens that a bucket holds.
const BURST: f64 = 4.0;

pub struct RateLimit {
    /// The time in which one token comes back.
    period: Seconds,
    full_at: Seconds,
}

impl RateLimit {
    pub fn one_every(period: Seconds) -> Self {
        Self { period, full_at: 0.0 }
    }

    /// The time until there is a token, which is zero if there is one now.
    pub fn delay(&self, now: Seconds) -> Seconds {
        (self.full_at - (BURST - 1.0) * self.period - now).max(0.0)
    }

    pub fn take(&mut self, now: Seconds) {
        self.full_at = self.full_at.max(now) + self.period;
    }

    pub fn give_back(&mut self) {
        self.full_at -= self.period;
    }
}
