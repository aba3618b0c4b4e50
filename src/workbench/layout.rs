//! The simulated fleet of a replay, where flags describe it.

use std::num::NonZeroU16;

use super::hardware::Hardware;
use super::model::{PoolModel, WorkerModel};
use crate::config::{PoolConfig, Role, WorkerConfig};

#[derive(Clone, Debug, clap::Args)]
pub struct Layout {
    /// Simulated workers.
    #[arg(long, value_name = "N", default_value = "8")]
    pub workers: NonZeroU16,
    /// Data-parallel ranks of each.
    #[arg(long, value_name = "N", default_value = "1")]
    pub dp: NonZeroU16,
    /// How many of the workers only prefill. The rest then only decode.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub prefill: u16,
    /// How many of the workers are slow.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub slow: u16,
    /// How many times as long their steps take.
    #[arg(long, value_name = "N", default_value = "3")]
    pub slow_by: NonZeroU16,
    /// The size of cache that the workers report, if it is not the one that they have.
    #[arg(long, value_name = "N")]
    pub reported_kv_tokens: Option<u64>,
    #[command(flatten)]
    pub hardware: Hardware,
}

impl Layout {
    pub fn pool(&self) -> PoolModel {
        let worker = |index: u16| {
            let role = (self.prefill > 0).then_some(if index < self.prefill { Role::Prefill } else { Role::Decode });
            let config = WorkerConfig::new(format!("http://worker-{index}").parse().expect("a URL"), role);
            let kv_tokens = self.reported_kv_tokens.or(Some(self.hardware.kv_tokens));
            let slowdown = if index < self.slow { self.slow_by.get().into() } else { 1.0 };
            let profile = Hardware { slowdown, ..self.hardware }.profile();
            WorkerModel::assumed(WorkerConfig { dp_size: Some(self.dp), kv_tokens, ..config }, profile)
        };
        let workers = (0..self.workers.get()).map(worker).collect();
        PoolModel { name: "replay".into(), stated: PoolConfig::default(), workers, hardware: self.hardware }
    }
}
