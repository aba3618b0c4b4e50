//! The part of a gateway's `/status` that describes its fleet.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::config::{Config, Engine, PoolConfig, Role};
use crate::fleet::Measured;

#[derive(Default, Deserialize)]
pub struct ObservedFleet {
    pools: Vec<ObservedPool>,
}

#[derive(Deserialize)]
pub(super) struct ObservedPool {
    name: String,
    policy: String,
    pub models: Vec<String>,
    targets: Vec<ObservedTarget>,
}

#[derive(Deserialize)]
pub(super) struct ObservedTarget {
    pub url: String,
    pub rank: u32,
    pub role: Role,
    pub engine: Engine,
    pub labels: BTreeMap<String, String>,
    state: String,
    pub context_tokens: Option<u32>,
    #[serde(default)]
    pub measured: Measured,
}

impl ObservedFleet {
    pub(super) fn pool(&self, name: &str) -> Option<&ObservedPool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// What stands in for the gateway's config: its pools and their policies, with every worker discovered.
    pub fn config(&self) -> Config {
        let stated = |pool: &ObservedPool| PoolConfig {
            policy: pool.policy.clone(),
            registration: true,
            ..PoolConfig::default()
        };
        Config { pools: self.pools.iter().map(|pool| (pool.name.clone(), stated(pool))).collect(), ..Config::default() }
    }
}

impl ObservedPool {
    /// The targets of each worker.
    pub fn workers(&self) -> impl Iterator<Item = &[ObservedTarget]> {
        self.targets.chunk_by(|a, b| a.url == b.url)
    }
}

impl ObservedTarget {
    /// Whether it has said what it is, and still answers.
    pub fn is_described(&self) -> bool {
        !["probing", "down"].contains(&self.state.as_str())
    }

    pub fn takes_work(&self) -> bool {
        ["up", "ejected"].contains(&self.state.as_str())
    }
}
