//! Workers and their targets: what the config states, completed by what each worker reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use twox_hash::XxHash3_64;

use crate::config::{Capabilities, Engine, Numbering, Role, WorkerConfig, WorkerUrl};
use crate::upstream::Endpoint;

/// For an engine that does not say: about what one large GPU holds of a small model.
const DEFAULT_KV_TOKENS: u64 = 1_000_000;
const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase", tag = "state", content = "cause")]
pub enum Status {
    /// Its first check is under way.
    #[default]
    Probing,
    Up,
    Down(String),
}

/// What probing has found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub status: Status,
    /// Grows when the worker restarts or comes back, after which what we knew of its cache is void.
    pub epoch: u32,
    /// The last that it said of itself.
    pub description: Option<Description>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    pub engine: Engine,
    pub version: Option<String>,
    pub capabilities: Capabilities,
    pub models: Vec<ModelCard>,
    pub role: Role,
    pub dp_size: Option<u16>,
    pub dp_start_rank: Option<u32>,
    pub bootstrap_port: Option<u16>,
    pub kv_tokens: Option<u64>,
    pub context_tokens: Option<u32>,
    /// Mooncake's name for each local rank.
    pub engine_ids: Vec<String>,
    /// Each rank's URL, if the server has a listener for each. This worker is then the one of `dp_start_rank` alone.
    pub listeners: BTreeMap<u32, WorkerUrl>,
}

/// An entry of `/v1/models`.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelCard {
    pub id: String,
    pub card: serde_json::Value,
}

pub struct Worker {
    pub endpoint: Arc<Endpoint>,
    pub config: WorkerConfig,
    pub status: Status,
    pub epoch: u32,
    pub engine: Engine,
    /// The release of its engine, if it says.
    pub version: Option<String>,
    pub capabilities: Capabilities,
    pub role: Role,
    pub dp_size: u16,
    pub dp_start_rank: u32,
    /// False while the two above are guesses.
    pub ranks_known: bool,
    /// The engine's own number for its first rank, however the config numbers it for clients.
    pub first_engine_rank: u32,
    /// Each rank's URL, if its server has a listener for each.
    pub listeners: BTreeMap<u32, WorkerUrl>,
    pub bootstrap_port: u16,
    pub kv_tokens: u64,
    /// The most tokens that a prompt and its answer may have together, if it says.
    pub context_tokens: Option<u32>,
    pub models: Vec<ModelCard>,
    pub engine_ids: Vec<String>,
}

impl Worker {
    pub fn new(endpoint: Arc<Endpoint>, config: WorkerConfig, engine: Option<Engine>, report: Report) -> Self {
        let start_known = match engine {
            Some(Engine::Sglang | Engine::Openai) => true,
            Some(Engine::Vllm) | None => config.dp_start_rank.is_some(),
        };
        let ranks_known = report.description.is_some() || (config.dp_size.is_some() && start_known);
        let said = report.description.unwrap_or_default();
        Self {
            status: report.status,
            epoch: report.epoch,
            engine: engine.unwrap_or(said.engine),
            role: config.role.unwrap_or(said.role),
            version: said.version,
            capabilities: said.capabilities,
            dp_size: config.dp_size.map(u16::from).filter(|_| said.listeners.is_empty()).or(said.dp_size).unwrap_or(1),
            dp_start_rank: config.dp_start_rank.or(said.dp_start_rank).unwrap_or(0),
            ranks_known,
            first_engine_rank: said.dp_start_rank.or(config.dp_start_rank).unwrap_or(0),
            listeners: said.listeners,
            bootstrap_port: config.bootstrap_port.or(said.bootstrap_port).unwrap_or(DEFAULT_BOOTSTRAP_PORT),
            kv_tokens: config.kv_tokens.or(said.kv_tokens).unwrap_or(DEFAULT_KV_TOKENS),
            context_tokens: said.context_tokens,
            models: said.models,
            engine_ids: said.engine_ids,
            endpoint,
            config,
        }
    }

    /// A worker that is taken to be up and to be as its config says, for simulations and trials.
    pub fn assumed(config: WorkerConfig, engine: Engine) -> Self {
        let report = Report { status: Status::Up, epoch: 0, description: Some(Description::default()) };
        Self::new(Endpoint::new(config.url.clone()), config, Some(engine), report)
    }

    pub fn url(&self) -> &str {
        self.config.url.as_str()
    }

    pub fn takes_work(&self) -> bool {
        self.status == Status::Up && !self.config.drain
    }

    /// Names one of its ranks alike across reloads, restarts and gateways.
    pub fn target_id(&self, local: u16) -> u64 {
        XxHash3_64::oneshot_with_seed(local.into(), self.url().as_bytes())
    }
}

/// One data-parallel rank of one worker.
#[derive(Clone)]
pub struct Target {
    pub worker: Arc<Worker>,
    pub local: u16,
    pub id: u64,
    /// Where the fleet keeps its state.
    pub slot: usize,
}

impl Target {
    /// The number by which clients name it.
    pub fn rank(&self) -> i64 {
        i64::from(self.worker.dp_start_rank) + i64::from(self.local)
    }

    /// The engine's own number for it, by which it offsets the ports of cache events.
    pub fn engine_rank(&self) -> u32 {
        self.worker.first_engine_rank.saturating_add(self.local.into())
    }

    /// The number to tell the worker. One that seems to have a single rank is left to balance by itself, since it
    /// may have more than it reports.
    pub fn rank_for_worker(&self, named_by_client: bool) -> Option<i64> {
        match self.worker.config.rank_numbering {
            _ if !self.worker.listeners.is_empty() => Some(self.worker.first_engine_rank.into()),
            Some(Numbering::Global) => Some(self.rank()),
            _ => (self.worker.dp_size > 1 || named_by_client).then_some(self.local.into()),
        }
    }
}
