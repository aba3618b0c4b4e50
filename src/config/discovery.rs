//! Where in Kubernetes a pool's workers are found.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::kinds::Role;
use super::secret::Secret;
use super::values::{Period, WorkerUrl, any_case};

/// The pods that match a selector, each of which is a worker.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pods {
    /// As for `kubectl get pods --selector`.
    pub selector: String,
    pub port: PodPort,
    /// If omitted, the gateway's own, or `default` outside a cluster.
    pub namespace: Option<String>,
    /// If omitted, each pod's `shunter/role`, or else what the worker says.
    #[serde(default, deserialize_with = "any_case")]
    pub role: Option<Role>,
}

/// Where a pod's engine listens: a number, or the name of a container's port.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a port's number or name")]
pub enum PodPort {
    Number(u16),
    Name(String),
}

/// How the API server is reached. Within a cluster, none of this is needed.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    /// If omitted, the gateway's own cluster, with its service account.
    pub url: Option<WorkerUrl>,
    /// PEM certificates that vouch for it.
    pub ca: Option<PathBuf>,
    /// A bearer token that may list and watch pods.
    pub token: Option<Secret>,
    /// A connection that is silent for this long is replaced.
    pub timeout: Period,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self { url: None, ca: None, token: None, timeout: Period::seconds(30) }
    }
}
