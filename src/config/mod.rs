//! The config file's format. Doc comments here are the descriptions in its JSON Schema.

mod access;
mod capabilities;
mod discovery;
mod files;
mod hooks;
mod kinds;
mod models;
mod parse;
mod pool;
mod replicas;
mod rules;
mod secret;
mod telemetry;
mod tenant;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

pub use access::Access;
pub use capabilities::{Capabilities, RankCarrier, RouteCapabilities};
pub use discovery::{Kubernetes, PodPort, Pods};
pub use files::Files;
pub use hooks::Hooks;
pub use kinds::{Connector, Engine, Role};
pub use models::ModelConfig;
pub use parse::{ConfigError, Source};
pub use pool::{CacheEvents, Numbering, OnError, PoolConfig, WorkerConfig};
pub use replicas::Replicas;
pub use rules::{Health, Retries, Rules, Timeouts};
pub use secret::{Secret, Secrets};
pub use telemetry::{OtlpConfig, TelemetryConfig};
pub use tenant::TenantConfig;
pub use values::{Period, Size, WorkerUrl, parse_address};

/// A shunter gateway's configuration.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub pools: BTreeMap<String, PoolConfig>,
    pub models: BTreeMap<String, ModelConfig>,
    pub tenants: BTreeMap<String, TenantConfig>,
    pub hooks: Hooks,
    pub access: Access,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub retries: Retries,
    pub health: Health,
    pub telemetry: TelemetryConfig,
    pub replicas: Option<Replicas>,
    pub kubernetes: Kubernetes,
}

impl Config {
    pub fn rules(&self, pool: &PoolConfig) -> Rules {
        Rules {
            timeouts: pool.timeouts.over(&self.timeouts),
            retries: pool.retries.over(&self.retries),
            health: pool.health.over(&self.health),
        }
    }

    /// Whether a pool is someone else's API, unless its workers turn out to be SGLang or vLLM.
    pub fn may_be_hosted(&self, name: &str) -> bool {
        let pool = &self.pools[name];
        let mut fallbacks = self.models.values().flat_map(|model| &model.fallbacks);
        pool.hosted.unwrap_or_else(|| pool.api_key.is_some() && fallbacks.any(|fallback| fallback.pool == name))
    }

    /// Whether any two tenants must not share a cache.
    pub fn separates_caches(&self) -> bool {
        let mut groups = self.tenants.values().map(|tenant| &tenant.cache_group);
        let first = groups.next();
        groups.any(|group| group.is_none() || Some(group) != first)
    }
}

/// The only table that needs a restart.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    /// Where clients connect.
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    /// Where metrics, status and the live page are served.
    #[serde(deserialize_with = "values::address")]
    pub admin: SocketAddr,
    /// One for each core if omitted.
    pub threads: Option<NonZeroUsize>,
    /// Serves clients over TLS.
    pub tls: Option<Tls>,
    /// PEM certificates that vouch for `https` workers, in place of the system's.
    pub worker_ca: Option<PathBuf>,
}

impl Default for Server {
    fn default() -> Self {
        let loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        Self { listen: loopback(8000), admin: loopback(9180), threads: None, tls: None, worker_ca: None }
    }
}

/// PEM files, whose contents are reloaded live.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The largest request body.
    pub body: Size,
    /// All request bodies in memory together.
    pub buffered: Size,
    /// Requests that a pool's queue holds.
    pub queue_requests: usize,
    /// Bodies that a pool's queue holds.
    pub queue_bytes: Size,
    /// Bodies and answers that are kept so that streams can be resumed.
    pub resume_bytes: Size,
    /// Entries in a pool's prefix index: about 100 bytes each, for up to 256 tokens on one target.
    pub prefix_blocks: usize,
    /// Sticky sessions that a pool remembers, and stored responses that the gateway does.
    pub sessions: NonZeroUsize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: Size::mib(64),
            buffered: Size::mib(2048),
            queue_requests: 20_000,
            queue_bytes: Size::mib(1024),
            resume_bytes: Size::mib(1024),
            prefix_blocks: 2_000_000,
            sessions: NonZeroUsize::new(200_000).expect("not zero"),
        }
    }
}
