//! Whether a failed attempt gets another, and what a later success proves of the earlier ones.

use std::sync::Arc;
use std::time::SystemTime;

use http::header::RETRY_AFTER;

use super::failure::{Cause, Failure, Fault, record_failure};
use super::fallback::Departure;
use super::quarantine::{Finding, Strikes};
use super::search::Search;
use crate::clock::{self, Seconds};
use crate::control::ServedPool;
use crate::error::Refusal;
use crate::fleet::Target;
use crate::scheduler::Placement;

/// How long a worker rests after a 429 that does not say, and at most.
const DEFAULT_REST: Seconds = 1.0;
const MAX_REST: Seconds = 60.0;

/// One request's failed attempts.
#[derive(Default)]
pub struct Retries {
    /// With nowhere else to go, the client gets this rather than a word on the lack of workers.
    pub last: Option<Box<Failure>>,
    /// The place that a stalled request has found.
    pub reserved: Option<Box<Placement>>,
    /// Set if the request may have crashed a worker.
    pub strikes: Option<Strikes>,
    pub has_seen_a_crash: bool,
    /// Set if the request is to leave its pool for a fallback.
    pub departure: Option<Departure>,
    /// The targets that may have died under the request, unless it has already waited for them.
    lost: Vec<Target>,
    has_waited: bool,
    /// Whether a target that has lost the request may get it again, if it lives and there is no other.
    pub takes_survivor: bool,
    has_moved: bool,
    pending: Vec<(Arc<ServedPool>, Target, Penalty)>,
}

/// What a target gets if another serves the request that it failed.
enum Penalty {
    Failure,
    RestUntil(Seconds),
}

impl Retries {
    pub fn new(strikes: Option<Strikes>) -> Self {
        Self { strikes, ..Self::default() }
    }

    /// For the rest of a stream, which goes to the workers of the `lost` targets only if there is no other.
    pub fn of_move(lost: &[Target], search: &mut Search) -> Self {
        for target in lost {
            search.avoid_worker(target.worker.url());
        }
        let last = lost.last().map(|target| Failure::of(target, Cause::broken("it lost the stream")));
        Self { last, lost: lost.to_vec(), takes_survivor: true, ..Self::default() }
    }

    /// Starts over in another pool. A success there still shows the failures here to have been the workers' own.
    pub fn leave_pool(&mut self) {
        *self = Self { strikes: self.strikes.take(), pending: std::mem::take(&mut self.pending), ..Self::default() };
    }

    /// Readies `search` for another attempt, or gives the failure back if it is final.
    pub fn retry(&mut self, failure: Box<Failure>, search: &mut Search) -> Result<(), Box<Failure>> {
        let fault = failure.fault();
        let is_unreached = matches!(failure.cause, Cause::Unreached(_));
        for target in &failure.targets {
            search.routing.tried.push(target.id);
            if fault == Fault::Worker || self.has_seen_a_crash {
                self.lost.push(target.clone());
            }
            if is_unreached || fault == Fault::Busy || self.has_seen_a_crash {
                search.avoid_worker(target.worker.url());
            }
            let penalty = match fault {
                Fault::Unproven => Penalty::Failure,
                Fault::Busy => Penalty::RestUntil(clock::now() + retry_after(&failure.cause).unwrap_or(DEFAULT_REST)),
                Fault::Gateway | Fault::Client | Fault::TooLong(_) | Fault::Worker => continue,
            };
            self.pending.push((search.served.clone(), target.clone(), penalty));
        }
        // The budget is for retries that may add work to a fleet in trouble. A request that was turned away made none.
        let is_retried = search.has_attempts_left()
            && match fault {
                Fault::Gateway | Fault::Client => false,
                Fault::TooLong(context) => {
                    search.routing.too_long_for = Some(context);
                    search.served.pool.workers.iter().any(|it| it.takes_work() && it.context_tokens > Some(context))
                }
                Fault::Busy => true,
                Fault::Unproven | Fault::Worker => is_unreached || search.served.retries.spend(),
            };
        if !is_retried {
            return Err(failure);
        }
        search.routing.attempt += 1;
        self.last = Some(failure);
        Ok(())
    }

    /// Takes in whether the last attempt's worker has crashed. The error refuses a request that has crashed two.
    pub fn note(&mut self, finding: Finding) -> Result<(), Refusal> {
        match finding {
            Finding::NoCrash => return Ok(()),
            Finding::Bystander => {}
            Finding::Suspect(strikes) => self.strikes.insert(strikes).check()?,
        }
        self.has_seen_a_crash = true;
        Ok(())
    }

    /// The targets whose return a request with nowhere else to go may wait for. It may do so once.
    pub fn take_lost(&mut self, search: &Search) -> Option<Vec<Target>> {
        let may_wait = !self.lost.is_empty() && search.served.rules.retries.attempts.get() > 1;
        (may_wait && !std::mem::replace(&mut self.has_waited, true)).then(|| std::mem::take(&mut self.lost))
    }

    /// Whether an attempt that stalls may be placed elsewhere.
    pub fn may_move(&self, search: &Search) -> bool {
        !self.has_moved && self.strikes.is_none() && search.has_attempts_left()
    }

    pub fn moved(&mut self, placement: Placement) {
        self.has_moved = true;
        self.reserved = Some(placement.into());
    }

    /// Another target has answered, so the request was not at fault.
    pub fn succeeded(&mut self) {
        for (served, target, penalty) in self.pending.drain(..) {
            let fleet = &served.pool.state.fleet;
            match penalty {
                Penalty::Failure => {
                    record_failure(fleet, &target, &served.rules.health, "it answered with a server error");
                }
                Penalty::RestUntil(until) => {
                    served.pool.targets_of(target.worker.url()).iter().for_each(|rank| fleet.rest(rank, until));
                }
            }
        }
    }
}

/// The pause that a reply asks for, in seconds or as a date.
fn retry_after(cause: &Cause) -> Option<Seconds> {
    let Cause::Answered(_, reply) = cause else { return None };
    let text = reply.head.as_ref()?.headers.get(RETRY_AFTER)?.to_str().ok()?;
    let pause = match httpdate::parse_http_date(text) {
        Ok(date) => date.duration_since(SystemTime::now()).unwrap_or_default().as_secs_f64(),
        Err(_) => text.parse().ok().filter(|seconds| *seconds >= 0.0)?,
    };
    Some(MAX_REST.min(pause))
}
