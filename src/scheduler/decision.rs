//! What can come of asking for a target.

use crate::clock::Seconds;
use crate::error::Refusal;
use crate::fleet::{Claim, Lease};

pub struct Placement {
    pub prefill: Option<Lease>,
    /// The leg whose answer the client gets.
    pub main: Lease,
}

#[allow(clippy::large_enum_variant, reason = "nearly every decision is the large one, and a box would allocate")]
pub enum Decision {
    Go(Placement),
    Hold(Hold),
    Refuse(Refusal),
}

/// How a request's wait ends.
pub type Outcome = Result<Placement, Refusal>;

pub struct Hold {
    /// The lowest class goes first, and within it the lowest order.
    pub class: f64,
    pub order: f64,
    /// Equal for requests that look alike to the script in all but their prompts.
    pub flow_key: u64,
    /// What it would ask of the target that it is waiting for.
    pub tentative_claim: Option<Claim>,
    /// How soon its wait ends by itself, if that is known.
    pub ends_in: Option<Seconds>,
    pub cause: HoldCause,
    /// Whether the script has read something that changes with no change of load.
    pub is_timed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HoldCause {
    NoWorker,
    /// No cache has room for its session.
    Room,
    /// The script has held it for some other reason.
    Policy,
    /// The fleet is full, and tenants or kinds of traffic compete for it.
    Share,
    Replicas,
}

impl HoldCause {
    const ALL: [Self; 5] = [Self::NoWorker, Self::Room, Self::Policy, Self::Share, Self::Replicas];

    /// The cause with this name in the access log.
    pub fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|cause| cause.name() == name).unwrap_or(Self::Policy)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NoWorker => "no_worker",
            Self::Room => "room",
            Self::Policy => "policy",
            Self::Share => "share",
            Self::Replicas => "replicas",
        }
    }

    /// The words that follow "waiting for". `best` is the target that the script found best.
    pub fn waits_for(self, best: Option<&str>) -> String {
        match (self, best) {
            (Self::NoWorker, _) => "a worker to come up".into(),
            (Self::Room, _) => "a cache to have room for its session".into(),
            (Self::Policy, Some(target)) => format!("{target}, which the policy finds best but too busy"),
            (Self::Policy, None) => "the policy to let it go".into(),
            (Self::Share, _) => "its turn in a full fleet, among other tenants or interactive requests".into(),
            (Self::Replicas, _) => "other gateways to tell of their choices".into(),
        }
    }
}

impl Hold {
    /// For a request that waits on the gateway rather than on a target.
    pub const FIRST: Self = Self {
        class: f64::MIN,
        order: f64::MIN,
        flow_key: 0,
        tentative_claim: None,
        ends_in: None,
        cause: HoldCause::NoWorker,
        is_timed: true,
    };
}
