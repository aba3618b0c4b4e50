//! The ways in which an attempt can fail, whose fault each is, and what the client is told.

use http::StatusCode;

use super::sink::Stop;
use crate::clock;
use crate::config::{Engine, Health};
use crate::engine::reply::{says_aborted, says_too_long};
use crate::error::Refusal;
use crate::fleet::{Fleet, Lease, Target};
use crate::throttle::throttled;
use crate::upstream::{self, Reply};

/// Why an attempt ends short of a whole answer.
pub enum Interruption {
    /// No other attempt would help.
    Stopped(Stop),
    Failed(Box<Failure>),
    /// A resumable stream's worker has drained for as long as it may.
    Drained,
}

pub struct Failure {
    /// Both legs' targets, if it cannot be told which failed.
    pub targets: Vec<Target>,
    pub cause: Cause,
}

pub enum Cause {
    /// The gateway could not open a connection, for want of something of its own.
    Local(Refusal),
    /// The worker never saw the request.
    Unreached(Refusal),
    /// The connection broke.
    Broken(Refusal),
    /// The worker went silent.
    Silent(Refusal),
    /// The worker answered with an error, as its status or its stream's first event. The reply can be passed on.
    Answered(StatusCode, Box<Reply>),
    /// The worker reported an error in a way that cannot be passed on.
    Reported(Refusal),
}

/// The one classification of failures, from which retries and health both follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Gateway,
    /// The request would fare no better elsewhere.
    Client,
    /// The request is too long for a context of this many tokens.
    TooLong(u32),
    /// The worker asks for a pause. It gets one once another has had room.
    Busy,
    /// A server error may be the request's own doing. It is the worker's once another has done better.
    Unproven,
    Worker,
}

impl Failure {
    pub fn of(target: &Target, cause: impl Into<Cause>) -> Box<Self> {
        Box::new(Self { targets: vec![target.clone()], cause: cause.into() })
    }

    pub fn fault(&self) -> Fault {
        let status = match &self.cause {
            Cause::Local(_) => return Fault::Gateway,
            Cause::Unreached(_) | Cause::Broken(_) | Cause::Silent(_) => return Fault::Worker,
            Cause::Answered(status, _) | Cause::Reported(Refusal { status, .. }) => *status,
        };
        if let [Target { worker, .. }] = &self.targets[..]
            && let Some(context) = worker.context_tokens
            && self.is_too_long()
        {
            return Fault::TooLong(context);
        }
        // A retry would undo a trainer's abort.
        if self.is_aborted() { Fault::Client } else { Fault::of(status) }
    }

    pub fn is_too_long(&self) -> bool {
        self.cause.status() == Some(StatusCode::BAD_REQUEST) && self.says(says_too_long)
    }

    pub fn is_aborted(&self) -> bool {
        self.says(says_aborted)
    }

    /// Whether the worker's own words are those that its engine has for something.
    fn says(&self, are_the_words: fn(Engine, &[u8]) -> bool) -> bool {
        let text = match &self.cause {
            Cause::Answered(_, reply) => reply.peeked(),
            Cause::Reported(refusal) => refusal.message.as_bytes(),
            Cause::Local(_) | Cause::Unreached(_) | Cause::Broken(_) | Cause::Silent(_) => return false,
        };
        self.targets.iter().any(|target| are_the_words(target.worker.engine, text))
    }

    /// Records what is known at once. What depends on the next attempt is left to `Retries`.
    pub fn record(&self, fleet: &Fleet, rules: &Health) {
        match self.fault() {
            Fault::Gateway => throttled!(error, "{}", self.cause.refusal().message),
            Fault::Worker => {
                for target in &self.targets {
                    record_failure(fleet, target, rules, &self.cause.refusal().message);
                }
            }
            Fault::Client | Fault::TooLong(_) | Fault::Busy | Fault::Unproven => {}
        }
    }
}

impl Cause {
    pub fn broken(detail: impl std::fmt::Display) -> Self {
        Self::Broken(worker_failed(detail))
    }

    pub fn timed_out() -> Self {
        Self::Silent(Refusal::new(StatusCode::GATEWAY_TIMEOUT, "worker_timeout", "The worker did not answer in time."))
    }

    pub(super) fn out_of_reach() -> Self {
        Self::Silent(worker_failed("it is out of reach"))
    }

    /// The status of an error that the worker itself has told of.
    pub(super) fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Answered(status, _) | Self::Reported(Refusal { status, .. }) => Some(*status),
            Self::Local(_) | Self::Unreached(_) | Self::Broken(_) | Self::Silent(_) => None,
        }
    }

    /// What went wrong, with none of a worker's own text, which may quote the prompt.
    pub(super) fn in_our_words(&self) -> String {
        match (self.status(), self.refusal().message) {
            (Some(status), _) => format!("the worker answered {status}"),
            (None, message) => message[..1].to_lowercase() + message[1..].trim_end_matches('.'),
        }
    }

    /// The gateway's own words for it. A worker's answer needs them only if it is prefill's and comes late.
    pub(super) fn refusal(&self) -> Refusal {
        match self {
            Self::Local(refusal)
            | Self::Unreached(refusal)
            | Self::Broken(refusal)
            | Self::Silent(refusal)
            | Self::Reported(refusal) => refusal.clone(),
            Self::Answered(status, _) => Refusal::new(*status, "prefill_failed", format!("Prefill answered {status}.")),
        }
    }
}

impl Fault {
    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            429 => Self::Busy,
            500 | 502..=504 => Self::Unproven,
            _ => Self::Client,
        }
    }
}

impl From<upstream::Error> for Cause {
    fn from(error: upstream::Error) -> Self {
        match error {
            upstream::Error::Local(detail) => {
                Self::Local(Refusal::unavailable("overloaded", format!("No worker can be reached: {detail}.")))
            }
            upstream::Error::Connect(_) => Self::Unreached(worker_failed(error)),
            upstream::Error::Transfer(_) => Self::broken(error),
        }
    }
}

impl From<std::io::Error> for Cause {
    fn from(error: std::io::Error) -> Self {
        upstream::Error::Transfer(error).into()
    }
}

impl From<Stop> for Interruption {
    fn from(stop: Stop) -> Self {
        Self::Stopped(stop)
    }
}

impl From<Box<Failure>> for Interruption {
    fn from(failure: Box<Failure>) -> Self {
        Self::Failed(failure)
    }
}

fn worker_failed(detail: impl std::fmt::Display) -> Refusal {
    Refusal::new(StatusCode::BAD_GATEWAY, "worker_failed", format!("The worker failed: {detail}."))
}

/// Counts a failure against a target.
pub fn record_failure(fleet: &Fleet, target: &Target, rules: &Health, detail: &str) {
    let (url, rank) = (target.worker.url(), target.rank());
    throttled!(warn, "{url} rank {rank} failed a request: {detail}");
    if fleet.record_failure(target, clock::now(), rules, detail) {
        log::warn!("{url} rank {rank} is set aside for now");
    }
}

/// Ends the lease of a request that got a client error, which is not counted against the target.
pub fn record_refusal(lease: Lease, status: StatusCode) {
    // A wrong port or key looks the same, and only the health check can tell.
    if matches!(status.as_u16(), 401 | 403..=405) {
        lease.target().worker.endpoint.suspect.notify_one();
    }
    lease.refused(clock::now());
}
