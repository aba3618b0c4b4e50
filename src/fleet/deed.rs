//! What this gateway does to a fleet, told to whoever keeps other gateways informed, and what they do, taken in.

use std::sync::Arc;

use super::{Claim, Fleet, Lease, Target};
use crate::clock::Seconds;
use crate::request::{Block, Prompt};

/// Each `u64` that comes first is the number of a lease.
pub enum Deed<'a> {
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
pub type Observer = Box<dyn Fn(Deed) + Send + Sync>;

impl Fleet {
    pub fn tell(&self, deed: Deed) {
        if let Some(observer) = &*self.observer.load() {
            observer(deed);
        }
    }

    /// Enters a prompt that this gateway or another has sent to a target.
    pub fn place(&self, target: &Target, prompt: &Prompt) {
        let mut index = self.index.lock();
        index.count_use(&prompt.blocks, prompt.tokens);
        index.insert(target.slot, &prompt.blocks);
    }

    /// Opens a lease for another gateway's request.
    pub fn mirror(self: &Arc<Self>, claim: Claim, sent: Seconds) -> Option<Lease> {
        let loads = &mut *self.loads.lock();
        let load = Some(&mut loads.slots[claim.target.slot]).filter(|load| load.id == claim.target.id)?;
        // The engine's last figures already have it as outside load.
        if sent < load.outside.at {
            load.outside.requests = (load.outside.requests - 1.0).max(0.0);
            load.outside.tokens = (load.outside.tokens - f64::from(claim.work)).max(0.0);
        }
        Some(Lease::open(self, loads, claim, None, sent))
    }
}
