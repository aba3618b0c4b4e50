//! Whether a request that finds no worker up should wait for one.

use super::pool::Pool;
use super::roster::DEFAULT_WAIT;
use crate::clock::Seconds;
use crate::config::Role;
use crate::fleet::Worker;
use crate::policy::RoutingRequest;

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
        let departed = self.state.roster.lock().last_departure(serves);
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
