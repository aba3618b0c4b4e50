//! Learns how much a pool's caches really hold, as a multiple of what the engines report. A host cache makes it more,
//! and other clients or a sliding window can make it less.

use serde::{Deserialize, Serialize};

const PROBES_PER_ESTIMATE: usize = 24;
/// While contexts near the limit are found cached, it rises by this factor with each estimate.
const GROWTH: f64 = 1.005;
const NEAR: f64 = 0.8;
/// A limit is set this far below the shallowest miss, and falls by this much if everything missed.
const MARGIN: f64 = 0.97;
const FALL: f64 = 0.7;
/// Below the first, the engines seem to cache nothing. Above the second, they seem to have no limit.
const LEAST: f64 = 0.2;
pub const MOST: f64 = 8.0;

/// A turn that came back to its target.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Probe {
    /// The size of cache that it took to keep its context, as a multiple of the reported one.
    pub depth: f64,
    pub is_hit: bool,
    /// Whether the answer has shown that. Until it does, `is_hit` is only what was expected.
    pub is_seen: bool,
}

impl Probe {
    pub fn saw(&mut self, is_hit: bool) {
        self.is_hit = is_hit;
        self.is_seen = true;
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Capacity {
    limit: Option<f64>,
    /// The last limit that rested on what was seen.
    seen_limit: Option<f64>,
    /// Set once nothing has been found cached at any depth, until something is.
    is_useless: bool,
    probes: Vec<Probe>,
}

impl Capacity {
    /// `None` until contexts have been lost for want of room.
    pub fn limit(&self) -> Option<f64> {
        self.limit
    }

    /// Whether the caches hold clearly less than the engines report.
    pub fn is_overstated(&self) -> bool {
        self.limit.is_some_and(|limit| limit < NEAR)
    }

    /// Where nothing will tell, a cache is taken to hold what it was last seen to, or else what its engine reports.
    pub fn probe(&self, depth: f64) -> Probe {
        Probe { depth, is_hit: depth <= self.seen_limit.unwrap_or(1.0), is_seen: false }
    }

    pub fn add(&mut self, probe: Probe) {
        self.probes.push(probe);
        if self.probes.len() == PROBES_PER_ESTIMATE {
            self.estimate();
            if 2 * self.probes.iter().filter(|probe| probe.is_seen).count() > PROBES_PER_ESTIMATE {
                self.seen_limit = self.limit;
            }
            self.probes.clear();
        }
    }

    fn estimate(&mut self) {
        self.probes.sort_by(|a, b| a.depth.total_cmp(&b.depth));
        // The cut that best parts hits from misses. Of equals it is the deepest, so that a stray miss changes nothing.
        let errors = |cut: &usize| (0..).zip(&self.probes).filter(|(at, probe)| probe.is_hit != (at < cut)).count();
        let cut = (0..=self.probes.len()).rev().min_by_key(errors).unwrap_or(0);
        let (kept, lost) = self.probes.split_at(cut);
        self.is_useless &= kept.is_empty();
        let believed = self.limit.unwrap_or(1.0);
        self.limit = match (kept.last(), lost) {
            _ if self.is_useless => None,
            (Some(deepest), [] | [_]) => {
                let growth = if lost.is_empty() && deepest.depth > NEAR * believed { GROWTH } else { 1.0 };
                self.limit.map(|limit| limit * growth).filter(|limit| *limit < MOST)
            }
            (Some(deepest), [shallowest, ..]) => Some(believed.max(deepest.depth).min(shallowest.depth * MARGIN)),
            (None, _) => Some(believed.min(FALL * lost[0].depth)),
        };
        if self.limit.is_some_and(|limit| limit < LEAST) {
            self.is_useless = kept.is_empty();
            self.limit = (!self.is_useless).then_some(LEAST);
        }
    }
}
