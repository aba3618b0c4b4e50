//! A pool and its workers, as a replay simulates them.

use std::sync::Arc;

use super::hardware::Hardware;
use super::profile::Profile;
use crate::config::{Config, Engine, PoolConfig, Role, WorkerConfig};
use crate::fleet::{ModelCard, Worker};
use crate::policy::Policy;
use crate::scheduler::{Pool, PoolState};

#[derive(Clone)]
pub struct PoolModel {
    pub name: String,
    pub stated: PoolConfig,
    pub workers: Vec<WorkerModel>,
    /// The flags, whose delays apply to every worker.
    pub hardware: Hardware,
}

#[derive(Clone)]
pub struct WorkerModel {
    /// What the gateway knows of it.
    pub config: WorkerConfig,
    pub engine: Engine,
    pub models: Vec<String>,
    pub context_tokens: Option<u32>,
    /// What each of its ranks is really like.
    pub profile: Profile,
    pub basis: Basis,
}

/// Where a worker's speeds come from, from the best source to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// They were fitted to the times in the trace.
    Timed,
    /// A gateway has learned them.
    Learned,
    /// Some of them are those of a similar worker.
    Borrowed,
    /// Some of them are the flags'.
    Assumed,
}

impl WorkerModel {
    /// It passes for vLLM, which also allows `skip`.
    pub fn assumed(config: WorkerConfig, profile: Profile) -> Self {
        Self { config, engine: Engine::Vllm, models: Vec::new(), context_tokens: None, profile, basis: Basis::Assumed }
    }

    pub fn role(&self) -> Role {
        self.config.role.unwrap_or_default()
    }

    pub fn ranks(&self) -> usize {
        self.config.dp_size.map_or(1, |size| size.get().into())
    }

    /// Such as `gpu=h100 zone=a`.
    pub fn labels(&self) -> String {
        Vec::from_iter(self.config.labels.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
    }

    fn worker(&self) -> Arc<Worker> {
        let card = |id: &String| ModelCard { id: id.clone(), card: serde_json::Value::Null };
        Arc::new(Worker {
            models: self.models.iter().map(card).collect(),
            context_tokens: self.context_tokens,
            ..Worker::assumed(self.config.clone(), self.engine)
        })
    }
}

impl PoolModel {
    pub(super) fn start(&self, policy: Arc<Policy>, config: &Config) -> Arc<Pool> {
        let workers = self.workers.iter().map(WorkerModel::worker).collect();
        Pool::new(&self.name, (config, &self.stated), policy, workers, PoolState::default())
    }

    /// Each rank's profile, in the order of the pool's targets.
    pub(super) fn profiles(&self) -> impl Iterator<Item = Profile> {
        self.workers.iter().flat_map(|worker| std::iter::repeat_n(worker.profile, worker.ranks()))
    }
}
