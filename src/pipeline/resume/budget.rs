//! The memory that all resumable streams may keep together.

use std::sync::atomic::{AtomicUsize, Ordering};

static KEPT: AtomicUsize = AtomicUsize::new(0);

/// One stream's part, which is given back on drop.
pub struct Allowance {
    bytes: usize,
    limit: usize,
}

impl Allowance {
    pub fn new(bytes: usize, limit: usize) -> Option<Self> {
        let mut allowance = Self { bytes: 0, limit };
        allowance.grow_to(bytes).then_some(allowance)
    }

    /// Returns false if there is no room. It takes an eighth more than is asked, so that few tokens need any.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes {
            return true;
        }
        let more = bytes + bytes / 8 - self.bytes;
        let raised = |kept| Some(kept + more).filter(|kept| *kept <= self.limit);
        let has_room = KEPT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, raised).is_ok();
        if has_room {
            self.bytes += more;
        }
        has_room
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        KEPT.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
