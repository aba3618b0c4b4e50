//! A pool's last requests, for the live page and `shunter why`. Slow and failed ones are kept for longer.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::summary::Summary;
use crate::clock::{self, Seconds};

/// The requests that are kept of each kind, and those that the page is given.
const KEPT: usize = 1000;
const LISTED: usize = 50;
const LISTED_AS_SLOW: usize = 10;
/// The page's slowest requests are those of this long.
const SLOWEST_OF: Seconds = 900.0;
/// A request is slow if it waited this many times the usual time, which each request moves by this much.
const SLOW_FACTOR: f64 = 3.0;
const GAIN: f64 = 0.01;

#[derive(Default)]
pub struct Recent(Mutex<Kept>);

/// In each list the latest comes first.
#[derive(Default)]
struct Kept {
    latest: VecDeque<Summary>,
    /// Those that were slow or failed, once they have left `latest`.
    notable: VecDeque<Summary>,
    usual_wait: Seconds,
}

impl Recent {
    pub fn push(&self, summary: Summary) {
        let kept = &mut *self.0.lock();
        kept.usual_wait += GAIN * (summary.wait() - kept.usual_wait);
        if kept.latest.len() == KEPT
            && let Some(oldest) = kept.latest.pop_back()
            && (oldest.wait() > SLOW_FACTOR * kept.usual_wait || oldest.status.is_server_error())
        {
            kept.notable.truncate(KEPT - 1);
            kept.notable.push_front(oldest);
        }
        kept.latest.push_front(summary);
    }

    /// The latest comes first.
    pub fn list(&self) -> Vec<Summary> {
        self.0.lock().latest.iter().take(LISTED).cloned().collect()
    }

    /// Those that waited longest for their answers to begin, the longest first.
    pub fn slowest(&self) -> Vec<Summary> {
        let since = clock::now() - SLOWEST_OF;
        let kept = self.0.lock();
        let mut all = Vec::from_iter(kept.all().filter(|summary| summary.started + summary.duration > since));
        all.sort_unstable_by(|a, b| b.wait().total_cmp(&a.wait()));
        all.into_iter().take(LISTED_AS_SLOW).cloned().collect()
    }

    /// The last request with this id.
    pub fn find(&self, id: &[u8]) -> Option<Summary> {
        self.0.lock().all().find(|summary| *summary.id == *id).cloned()
    }
}

impl Kept {
    fn all(&self) -> impl Iterator<Item = &Summary> {
        self.latest.iter().chain(&self.notable)
    }
}
