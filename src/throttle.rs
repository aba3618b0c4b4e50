//! Logging for events that traffic can repeat without end.

use parking_lot::Mutex;

use crate::clock::{self, Seconds};

const LINES_PER_SECOND: u32 = 10;

pub struct Throttle(Mutex<(Seconds, u32)>);

impl Throttle {
    pub const fn idle() -> Self {
        Self(Mutex::new((0.0, 0)))
    }

    pub fn admits(&self) -> bool {
        let (second, lines) = &mut *self.0.lock();
        let now = clock::now().floor();
        *lines = if now == *second { lines.saturating_add(1) } else { 1 };
        *second = now;
        *lines <= LINES_PER_SECOND
    }
}

/// Like `log::log!`, but each call site writes at most ten lines a second.
macro_rules! throttled {
    ($level:ident, $($message:tt)+) => {{
        static THROTTLE: $crate::throttle::Throttle = $crate::throttle::Throttle::idle();
        if THROTTLE.admits() {
            log::$level!($($message)+);
        }
    }};
}
pub(crate) use throttled;
