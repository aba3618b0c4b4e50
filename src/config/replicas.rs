//! The `[replicas]` table.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret::Secret;

/// Shares load, prefix placement, sticky sessions and limits with other gateways that have pools of the same names.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Replicas {
    /// Valkey or Redis, as `redis://[user:password@]host:port[/database]`, or `rediss://` for TLS.
    pub store: Secret,
    /// PEM certificates that vouch for a `rediss://` store. The system's if omitted.
    pub ca: Option<PathBuf>,
    /// Starts every key, so that separate fleets can use one store.
    #[serde(default = "default_name")]
    pub name: String,
    /// Placements that the store keeps for each pool, for a gateway that starts late.
    #[serde(default = "default_history")]
    pub history: NonZeroUsize,
}

fn default_name() -> String {
    "shunter".into()
}

fn default_history() -> NonZeroUsize {
    NonZeroUsize::new(50_000).expect("not zero")
}
