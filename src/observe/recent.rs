//! A pool's last few requests and where they went, for the live page.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::summary::Summary;

const KEPT: usize = 50;

#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Summary>>);

impl Recent {
    pub fn push(&self, summary: Summary) {
        let mut kept = self.0.lock();
        kept.truncate(KEPT - 1);
        kept.push_front(summary);
    }

    /// The latest comes first.
    pub fn list(&self) -> VecDeque<Summary> {
        self.0.lock().clone()
    }
}
