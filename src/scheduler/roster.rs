//! The workers of a pool that take work, and those that have lately ceased to.

use std::collections::HashSet;
use std::sync::Arc;

use crate::clock::{self, Seconds};
use crate::fleet::Worker;

/// Long enough for a restart or a weight update, and short enough that a real outage soon fails fast.
pub const DEFAULT_WAIT: Seconds = 30.0;

#[derive(Default)]
pub struct Roster {
    working: Vec<Arc<Worker>>,
    departed: Vec<(Arc<Worker>, Seconds)>,
}

impl Roster {
    /// Takes in the workers of a pool's new version.
    #[allow(clippy::disallowed_methods, reason = "a pool on a simulated clock loses no worker")]
    pub fn renew(&mut self, workers: &[Arc<Worker>], wait: Option<Seconds>) {
        let working = workers.iter().filter(|worker| worker.takes_work()).cloned().collect();
        let former = std::mem::replace(&mut self.working, working);
        let urls: HashSet<_> = self.working.iter().map(|worker| worker.url()).collect();
        let gone = former.into_iter().filter(|worker| !urls.contains(worker.url()));
        let now = clock::now();
        self.departed.retain(|(_, at)| now - at < wait.unwrap_or(DEFAULT_WAIT));
        self.departed.extend(gone.map(|worker| (worker, now)));
    }

    pub fn last_departure(&self, is_wanted: impl Fn(&Worker) -> bool) -> Option<Seconds> {
        self.departed.iter().rfind(|(worker, _)| is_wanted(worker)).map(|(_, at)| *at)
    }
}
