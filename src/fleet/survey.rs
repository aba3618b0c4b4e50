//! The load that a request met when it was placed.

use serde::{Deserialize, Serialize};

use super::lease::Lease;
use super::worker::Target;
use crate::clock::Seconds;

/// In a larger pool, only about this many targets are looked at, since every request pays for the look.
const SURVEYED: usize = 32;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The chosen target's other requests, the prefill that was ahead of this one, and the part of its KV cache in use.
    pub open: u32,
    pub queued_tokens: u32,
    pub kv_usage: f32,
    /// The other targets of its role that were up and were looked at, and their requests.
    pub others: u32,
    pub others_least_open: u32,
    pub others_most_open: u32,
}

impl Lease {
    /// It is to be called as soon as the lease is given. `targets` are the pool's.
    pub fn survey(&self, targets: &[Target], now: Seconds) -> Survey {
        let chosen = self.target();
        let loads = self.fleet().loads.lock();
        let open = |target: &Target| {
            let load = &loads.slots[target.slot];
            load.inflight + load.reported.outside_requests as u32
        };
        let facts = loads.facts(chosen.slot, now);
        let mut survey = Survey {
            open: open(chosen) - 1,
            queued_tokens: (facts.queued_tokens() - f64::from(self.claim.work)) as u32,
            kv_usage: facts.reading().kv_usage as f32,
            ..Survey::default()
        };
        let is_peer = |other: &&Target| {
            other.id != chosen.id && other.worker.role == chosen.worker.role && other.worker.takes_work()
        };
        for open in targets.iter().step_by(targets.len().div_ceil(SURVEYED).max(1)).filter(is_peer).map(open) {
            survey.others_least_open = if survey.others == 0 { open } else { survey.others_least_open.min(open) };
            survey.others_most_open = survey.others_most_open.max(open);
            survey.others += 1;
        }
        survey
    }
}
