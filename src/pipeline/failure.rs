//! The ways in which a worker can fail a request, and what the client is told of each.

use http::StatusCode;

use super::Context;
use crate::clock;
use crate::error::Refusal;
use crate::fleet::{Fleet, Lease, Target};
use crate::throttle::throttled;
use crate::upstream::{self, Reply};

pub struct Failure {
    /// Both legs', if it cannot be told which is at fault.
    pub targets: Vec<Target>,
    pub cause: Cause,
}

pub enum Cause {
    /// The worker never saw the request.
    Unreached(Refusal),
    /// The connection broke or went silent.
    Broken(Refusal),
    /// The worker answered with an error status. The body is left unread.
    Status(Box<Reply>),
    /// Prefill reported an error within a good status.
    Reported(Refusal),
}

impl Failure {
    pub fn of(lease: &Lease, cause: impl Into<Cause>) -> Box<Self> {
        Box::new(Self { targets: vec![lease.target().clone()], cause: cause.into() })
    }

    pub fn is_retryable(&self) -> bool {
        matches!(self.refusal().status.as_u16(), 500 | 502..=504)
    }

    pub fn refusal(&self) -> Refusal {
        match &self.cause {
            Cause::Unreached(refusal) | Cause::Broken(refusal) | Cause::Reported(refusal) => refusal.clone(),
            Cause::Status(reply) => {
                Refusal::new(reply.status, "prefill_failed", format!("Prefill answered {}.", reply.status))
            }
        }
    }
}

impl From<upstream::Error> for Cause {
    fn from(error: upstream::Error) -> Self {
        match error {
            upstream::Error::Local(_) | upstream::Error::Connect(_) => Self::Unreached(worker_failed(error)),
            upstream::Error::Transfer(_) => Self::Broken(worker_failed(error)),
        }
    }
}

impl From<std::io::Error> for Cause {
    fn from(error: std::io::Error) -> Self {
        upstream::Error::Transfer(error).into()
    }
}

pub fn worker_failed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(StatusCode::BAD_GATEWAY, "worker_failed", format!("The worker failed: {cause}."))
}

pub fn worker_timed_out() -> Refusal {
    Refusal::new(StatusCode::GATEWAY_TIMEOUT, "worker_timeout", "The worker did not answer in time.")
}

/// Counts a failure against a target.
pub fn blame(fleet: &Fleet, target: &Target, context: &Context, cause: &str) {
    let (url, rank) = (target.worker.url(), target.rank());
    throttled!(warn, "{url} rank {rank} failed a request: {cause}");
    if fleet.record_failure(target, clock::now(), &context.settings.config.health) {
        log::warn!("{url} rank {rank} is set aside for now");
    }
}
