//! What a simulation needs to know of a target, as the gateway has been told it or has learned it.

use serde::{Deserialize, Serialize};

use super::speed::PoolSpeed;
use super::state::Fleet;
use super::worker::Target;
use crate::clock::Seconds;

/// What has not been learned of this target itself is `None`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub models: Vec<String>,
    pub weight: Option<f64>,
    /// The size of its cache, as the config or its engine states it.
    pub kv_tokens: Option<u64>,
    /// What that cache has been seen to hold, once its pool has lost contexts for want of room.
    pub learned_kv_tokens: Option<u64>,
    /// Prompt tokens a second.
    pub prefill_rate: Option<f64>,
    /// The part of a first token's latency that prefill does not explain.
    pub delay_seconds: Option<Seconds>,
    /// Output tokens a second for one request, at its recent best.
    pub decode_rate: Option<f64>,
    /// The most requests that its engine runs at once.
    pub max_running: Option<u32>,
}

impl Fleet {
    pub fn measured(&self, target: &Target) -> Measured {
        let worker = &target.worker;
        let models = worker.models.iter().map(|model| model.id.clone()).collect();
        let loads = self.loads.lock();
        let load = &loads.slots[target.slot];
        // A pool that has seen nothing has no figures to lend.
        let own = load.speed.model(&PoolSpeed::default());
        Measured {
            models,
            weight: worker.config.weight,
            kv_tokens: Some(worker.kv_tokens),
            learned_kv_tokens: loads.sessions.capacity.limit().map(|limit| (limit * load.kv_tokens) as u64),
            prefill_rate: own.delay.map(|_| own.rate),
            delay_seconds: own.delay,
            decode_rate: Some(load.pace.decode_rate()).filter(|rate| *rate > 0.0),
            max_running: load.reported.slots.limit().map(|slots| slots as u32),
        }
    }
}
