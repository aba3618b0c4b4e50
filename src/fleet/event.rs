//! What this gateway does to a fleet, told to whoever keeps other gateways informed, and what they do, taken in.

use super::{Claim, Fleet, Target};
use crate::clock::Seconds;
use crate::request::{Block, Prompt};

/// Each `u64` that comes first is the number of a lease.
pub enum FleetEvent<'a> {
    Opened(u64, &'a Claim, Seconds),
    Answered(u64),
    /// With the answer's tokens.
    Completed(u64, u64),
    Closed(u64),
    Placed(&'a Target, &'a Prompt),
    Retracted(&'a Target, &'a [Block]),
    /// With the session's hash.
    Bound(&'a Target, u64),
}

/// Runs on the request path, at times under the lock on the loads.
pub type Observer = Box<dyn Fn(FleetEvent) + Send + Sync>;

impl Fleet {
    pub fn emit(&self, event: FleetEvent) {
        if let Some(observer) = &*self.observer.load() {
            observer(event);
        }
    }
}
