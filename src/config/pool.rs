//! A pool and its workers, as the file states them. What it leaves out is asked of the worker.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::discovery::Pods;
use super::kinds::{Connector, Engine, Role};
use super::rules::{PoolHealth, PoolRetries, PoolTimeouts};
use super::secret::Secret;
use super::values::{Network, Period, WorkerUrl, any_case, weight};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PoolConfig {
    /// A script's path from this file, or a shipped policy's name.
    pub policy: String,
    /// Values for the script's `param(name, default)` calls.
    pub params: BTreeMap<String, serde_json::Value>,
    /// Another policy, for a share of the conversations.
    pub candidate: Option<CandidateConfig>,
    /// What a request gets when the script fails. If omitted, `least_loaded` where that cannot break a rule.
    #[serde(deserialize_with = "any_case")]
    pub on_error: Option<OnError>,
    #[serde(deserialize_with = "any_case")]
    pub engine: Option<Engine>,
    /// How vLLM's prefill workers hand over their cache. `nixl` if omitted.
    #[serde(deserialize_with = "any_case")]
    pub connector: Option<Connector>,
    /// The names that select this pool.
    pub models: Vec<String>,
    /// Takes the requests that name no model.
    pub default: bool,
    /// The key that the workers want.
    pub api_key: Option<Secret>,
    /// The key that goes with a trainer's commands: SGLang's `--admin-api-key`. `api_key` if omitted.
    pub admin_key: Option<Secret>,
    /// Lends `api_key` to clients that have no key themselves, even beyond loopback.
    pub allow_anonymous: bool,
    /// Exact paths that are forwarded unread, such as audio uploads and WebSockets.
    pub passthrough: Vec<String>,
    pub workers: Vec<WorkerConfig>,
    pub cache_events: Option<CacheEvents>,
    /// Like `workers`, but each entry stands for every address of its URL's host, followed as they change.
    pub dns: Vec<WorkerConfig>,
    pub kubernetes: Vec<Pods>,
    /// Lets `/workers` on the admin listener add and remove workers.
    pub registration: bool,
    /// The hosts that may call `/workers`, and flush, pause or abort the pool's workers, on the client listener.
    pub trainers: Vec<Network>,
    /// A stream whose worker dies goes on at another.
    pub resume: bool,
    /// How long a request waits while no worker is up. If omitted, requests wait only in the 30 s after the last one went.
    pub wait_for_worker: Option<Period>,
    /// It is someone else's API, which gets only what the config sends it, and nothing about this fleet. If omitted,
    /// true for a fallback that has an `api_key` and is neither SGLang nor vLLM.
    pub hosted: Option<bool>,
    /// Asks for the usage of streams whose clients do not. If omitted, true once there are tenants or an access log.
    pub ask_usage: Option<bool>,
    pub timeouts: PoolTimeouts,
    pub retries: PoolRetries,
    pub health: PoolHealth,
}

impl PoolConfig {
    /// A hosted API is spoken to as any compatible server, whatever runs behind it.
    pub fn stated_engine(&self) -> Option<Engine> {
        if self.hosted == Some(true) { Some(Engine::Openai) } else { self.engine }
    }
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            policy: "cache_aware".into(),
            params: BTreeMap::new(),
            candidate: None,
            on_error: None,
            engine: None,
            connector: None,
            models: Vec::new(),
            default: false,
            api_key: None,
            admin_key: None,
            allow_anonymous: false,
            passthrough: Vec::new(),
            workers: Vec::new(),
            cache_events: None,
            dns: Vec::new(),
            kubernetes: Vec::new(),
            registration: false,
            trainers: Vec::new(),
            resume: false,
            wait_for_worker: None,
            hosted: None,
            ask_usage: None,
            timeouts: PoolTimeouts::default(),
            retries: PoolRetries::default(),
            health: PoolHealth::default(),
        }
    }
}

/// A policy that is being compared with its pool's own.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CandidateConfig {
    /// A script's path from this file, or a shipped policy's name.
    pub policy: String,
    /// Values for the script's `param(name, default)` calls.
    #[serde(default)]
    pub params: BTreeMap<String, serde_json::Value>,
    /// The part of the conversations that it routes, from 0 to 1.
    pub share: f64,
}

/// Follows the workers' KV cache events, to know what each rank has cached.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheEvents {
    /// A folder with the model's `tokenizer.json` and `tokenizer_config.json`. Without it, events bear only on
    /// prompts that come as token ids.
    pub tokenizer: Option<PathBuf>,
    /// The port in the workers' `--kv-events-config`, for releases that do not report it.
    pub port: Option<u16>,
    /// The port of its `replay_endpoint`.
    pub replay_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkerConfig {
    pub url: WorkerUrl,
    #[serde(default, deserialize_with = "any_case")]
    pub role: Option<Role>,
    /// Its data-parallel ranks.
    pub dp_size: Option<NonZeroU16>,
    /// The rank by which clients name its first.
    pub dp_start_rank: Option<u32>,
    /// Which number the worker is told. `local` if omitted.
    #[serde(default, deserialize_with = "any_case")]
    pub rank_numbering: Option<Numbering>,
    /// Where a prefill worker meets decode workers.
    pub bootstrap_port: Option<u16>,
    /// Tokens that each rank's prefix cache holds.
    pub kv_tokens: Option<u64>,
    /// The port of its cache events, in place of the pool's `cache_events.port`.
    pub events_port: Option<u16>,
    /// The port of their replay, which goes with `events_port`.
    pub events_replay_port: Option<u16>,
    /// For scripts.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// For scripts. 1 if omitted.
    #[serde(default, deserialize_with = "weight")]
    pub weight: Option<f64>,
    /// Gets no new work.
    #[serde(default)]
    pub drain: bool,
    /// With `drain`, in a pool with `resume`: its remaining streams move to other workers after this long.
    #[serde(default)]
    pub drain_within: Option<Period>,
}

impl WorkerConfig {
    pub fn new(url: WorkerUrl, role: Option<Role>) -> Self {
        Self {
            url,
            role,
            dp_size: None,
            dp_start_rank: None,
            rank_numbering: None,
            bootstrap_port: None,
            kv_tokens: None,
            events_port: None,
            events_replay_port: None,
            labels: BTreeMap::new(),
            weight: None,
            drain: false,
            drain_within: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Numbering {
    /// From 0 on each worker.
    Local,
    /// From `dp_start_rank`.
    Global,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    LeastLoaded,
    Reject,
}
