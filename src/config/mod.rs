//! The config file's format. Doc comments here are the descriptions in its JSON Schema.

mod access;
mod capabilities;
mod discovery;
mod files;
mod hooks;
mod kinds;
mod parse;
mod pool;
mod replicas;
mod secret;
mod telemetry;
mod tenant;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

pub use access::Access;
pub use capabilities::{Capabilities, RankCarrier, RouteCapabilities};
pub use discovery::{Kubernetes, PodPort, Pods};
pub use files::Files;
pub use hooks::Hooks;
pub use kinds::{Connector, Engine, Role};
pub use parse::{ConfigError, Source};
pub use pool::{CacheEvents, Numbering, OnError, PoolConfig, WorkerConfig};
pub use replicas::Replicas;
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

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// To open a connection to a worker.
    pub connect: Period,
    /// From sending a streamed request to its first event.
    pub first_byte: Period,
    /// From sending a request that is not streamed to its answer.
    pub whole_answer: Period,
    /// Between two chunks of an answer.
    pub idle: Period,
    /// For a client to send a head, or to send or take the next chunk. A whole upload may take ten times this.
    pub client: Period,
    /// In the queue behind `hold`.
    pub queue: Period,
    /// For open requests to end once the gateway is told to stop.
    pub drain: Period,
    /// A stream that has been silent this long gets a comment, so that load balancers leave it open.
    pub keep_alive: Period,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Period::seconds(5),
            first_byte: Period::seconds(600),
            whole_answer: Period::seconds(7200),
            idle: Period::seconds(600),
            client: Period::seconds(60),
            queue: Period::seconds(600),
            drain: Period::seconds(3600),
            keep_alive: Period::seconds(15),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retries {
    /// Tries for one request, the first included.
    pub attempts: NonZeroU32,
    /// Retries that a pool earns with each request. One that never reached a worker is free.
    pub budget: f64,
}

impl Default for Retries {
    fn default() -> Self {
        Self { attempts: NonZeroU32::new(3).expect("not zero"), budget: 0.2 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// Between health checks, each of which also reads the engine's load.
    pub interval: Period,
    /// For a worker to answer a check. One that is slow gets longer.
    pub timeout: Period,
    /// Failed checks in a row that mark a worker down. A refused connection does so at once.
    pub down_after: NonZeroU32,
    /// Failed requests in a row that eject a target.
    pub eject_after: NonZeroU32,
    /// How long it stays ejected. Each relapse doubles this, up to 64 times.
    pub eject_for: Period,
}

impl Default for Health {
    fn default() -> Self {
        let three = NonZeroU32::new(3).expect("not zero");
        Self {
            interval: Period::seconds(1),
            timeout: Period::seconds(5),
            down_after: three,
            eject_after: three,
            eject_for: Period::seconds(5),
        }
    }
}
