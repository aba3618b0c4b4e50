//! What this gateway does to a fleet, for whoever keeps other gateways informed.

use super::claim::Claim;
use super::worker::Target;
use crate::clock::Seconds;
use crate::request::{Block, Prompt};

pub enum FleetEvent<'a> {
    Opened { lease: u64, claim: &'a Claim, sent: Seconds },
    Answered { lease: u64 },
    UsageReported { lease: u64, prompt_tokens: u64, cached_tokens: u64 },
    Completed { lease: u64, output_tokens: u64 },
    Closed { lease: u64 },
    Placed { target: &'a Target, prompt: &'a Prompt },
    Retracted { target: &'a Target, blocks: &'a [Block] },
    Bound { target: &'a Target, session: u64 },
}

/// An observer runs on the request path, at times under the lock on the loads.
pub type Observer = Box<dyn Fn(FleetEvent) + Send + Sync>;
