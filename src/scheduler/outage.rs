//! Whether a request that finds no worker up should wait for one.

use std::sync::Arc;

use super::pool::Pool;
use crate::clock::{self, Seconds};
use crate::config::Role;
use crate::fleet::Worker;
use crate::policy::RoutingRequest;

/// Long enough for a restart or a weight update, and short enough that a real outage soon fails fast.
const DEFAULT_WAIT: Seconds = 30.0;

/// The workers that take work, and those that have lately ceased to.
#[derive(Default)]
pub(super) struct Roster {
    working: Vec<Arc<Worker>>,
    departed: Vec<(Arc<Worker>, Seconds)>,
}

impl Roster {
    /// Takes in the workers of a pool's new version.
    #[allow(clippy::disallowed_methods, reason = "a pool on a simulated clock loses no worker")]
    pub fn renew(&mut self, pool: &Pool) {
        let working = pool.workers.iter().filter(|worker| worker.takes_work()).cloned().collect();
        let former = std::mem::replace(&mut self.working, working);
        let is_gone = |worker: &Worker| !pool.targets_of(worker.url()).iter().any(|rank| rank.worker.takes_work());
        let now = clock::now();
        self.departed.retain(|(_, at)| now - at < pool.wait_for_worker.unwrap_or(DEFAULT_WAIT));
        self.departed.extend(former.into_iter().filter(|worker| is_gone(worker)).map(|worker| (worker, now)));
    }
}

impl Pool {
    /// Whether the request would be held because some leg of it has no worker up.
    pub fn awaits_worker(&self, routing: &RoutingRequest, now: Seconds) -> bool {
        let awaits = |role| self.awaits_role(routing, role, now);
        awaits(Role::Regular) && (self.disaggregated.is_none() || awaits(Role::Prefill) || awaits(Role::Decode))
    }

    pub(super) fn awaits_role(&self, routing: &RoutingRequest, role: Role, now: Seconds) -> bool {
        let model = routing.request.model.as_deref();
        let is_listed = self.workers.iter().any(|worker| lists(worker, model));
        let serves = |worker: &Worker| !is_listed || worker.models.is_empty() || lists(worker, model);
        let has_worker = self.workers.iter().any(|worker| worker.role == role && worker.takes_work() && serves(worker));
        // No other worker has a stored response, and a restart loses it.
        if has_worker || routing.worker.is_some() {
            return false;
        }
        let roster = self.state.roster.lock();
        let departed = roster.departed.iter().rfind(|(worker, _)| serves(worker)).map(|(_, at)| *at);
        match self.wait_for_worker {
            Some(wait) => now - departed.map_or(routing.arrived, |at| at.max(routing.arrived)) < wait,
            None => departed.is_some_and(|at| now - at < DEFAULT_WAIT),
        }
    }
}

/// Whether the worker reports this model, or the base of SGLang's `base:adapter`.
fn lists(worker: &Worker, model: Option<&str>) -> bool {
    let base = model.and_then(|model| model.rsplit_once(':')).map(|(base, _)| base);
    worker.models.iter().any(|card| [model, base].contains(&Some(&card.id)))
}
