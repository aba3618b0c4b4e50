//! An engine's own load figures.

use std::collections::{BTreeMap, BTreeSet};

use crate::fleet::Reading;

#[derive(Default)]
pub struct Readings {
    /// The engine's own number for each rank that it names. In order, they are its local ranks.
    pub ranks: BTreeSet<u32>,
    /// The figures of those ranks that have told their load.
    pub by_rank: BTreeMap<u32, Reading>,
    /// The tokens that one rank's cache holds.
    pub kv_tokens: Option<u64>,
    /// When the process that answered was started.
    pub started: Option<f64>,
}

impl Readings {
    /// Each local rank's reading, in order. If a rank is not named, no position can be trusted.
    pub fn by_local_rank(&self, dp_size: usize) -> Vec<Option<Reading>> {
        if self.ranks.len() < dp_size {
            return vec![None; dp_size];
        }
        self.ranks.iter().take(dp_size).map(|rank| self.by_rank.get(rank).copied()).collect()
    }
}
