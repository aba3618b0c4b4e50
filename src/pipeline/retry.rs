//! Whether a failed attempt gets another, and what a later success proves of the earlier ones.

use std::sync::Arc;

use super::failure::{Cause, Failure, Fault, record_failure};
use super::route::Search;
use crate::config::{Config, Health};
use crate::control::ServedPool;
use crate::fleet::Target;

/// One request's failed attempts.
#[derive(Default)]
pub struct Retries {
    /// With nowhere else to go, the client gets this rather than a word on the lack of workers.
    pub last: Option<Box<Failure>>,
    /// The targets that answered with a server error.
    unproven: Vec<(Arc<ServedPool>, Target)>,
}

impl Retries {
    /// Readies `search` for another attempt, or gives the failure back if it is final.
    pub fn retry(&mut self, failure: Box<Failure>, search: &mut Search, config: &Config) -> Result<(), Box<Failure>> {
        let fault = failure.cause.fault();
        let is_free = matches!(failure.cause, Cause::Unreached(_));
        for target in &failure.targets {
            search.routing.tried.push(target.id);
            if is_free {
                search.avoid_worker(target.worker.url());
            }
            if fault == Fault::Unproven {
                self.unproven.push((search.served.clone(), target.clone()));
            }
        }
        let is_allowed = fault != Fault::Client && search.routing.attempt < config.retries.attempts.get();
        if !(is_allowed && (is_free || search.served.retries.spend())) {
            return Err(failure);
        }
        search.routing.attempt += 1;
        self.last = Some(failure);
        Ok(())
    }

    /// Another target has answered, so the request was not at fault.
    pub fn succeeded(&mut self, rules: &Health) {
        for (served, target) in self.unproven.drain(..) {
            record_failure(&served.pool.state.fleet, &target, rules, "it answered with a server error");
        }
    }
}
