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
    /// Whether it waits for room in a cache.
    pub lacks_room: bool,
}

impl Hold {
    /// For a request that waits on the gateway rather than on a target.
    pub const FIRST: Self =
        Self { class: f64::MIN, order: f64::MIN, flow_key: 0, tentative_claim: None, ends_in: None, lacks_room: false };
}
