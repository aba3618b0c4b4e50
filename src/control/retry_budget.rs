//! The retries that a pool has earned.

use parking_lot::Mutex;

/// Lets a burst of retries through, as when a worker dies, but not a storm.
pub struct RetryBudget(Mutex<f64>);

impl Default for RetryBudget {
    fn default() -> Self {
        Self(Mutex::new(100.0))
    }
}

impl RetryBudget {
    pub fn earn(&self, retries: f64) {
        let mut saved = self.0.lock();
        *saved = (*saved + retries).min(1000.0);
    }

    pub fn spend(&self) -> bool {
        let mut saved = self.0.lock();
        let allowed = *saved >= 1.0;
        *saved -= f64::from(u8::from(allowed));
        allowed
    }
}
