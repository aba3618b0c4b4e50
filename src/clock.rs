//! Time as the scheduler sees it: a plain number, so that a replay can supply its own.

use std::sync::LazyLock;
use std::time::Instant;

/// Seconds on a clock that never goes back, from an arbitrary start.
pub type Seconds = f64;

pub fn now() -> Seconds {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}
