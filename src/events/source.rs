//! Asks a worker where each of its ranks publishes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use crate::config::Engine;
use crate::fleet::Target;

const TURNED_OFF: &str = "it publishes none over TCP; start it with --kv-events-config";

/// As vLLM describes it.
#[derive(Clone, Deserialize)]
pub struct Source {
    pub endpoint: String,
    pub replay_endpoint: Option<String>,
    #[serde(default)]
    pub topic: String,
}

/// As SGLang describes all of its ranks.
#[derive(Deserialize)]
struct PortRange {
    endpoint_host: String,
    endpoint_port_base: u16,
    replay_endpoint_port_base: Option<u16>,
    #[serde(default)]
    topic: String,
}

/// A source for each of one worker's targets.
pub async fn discover<F>(targets: &[Target], ask: impl FnOnce(&'static str) -> F) -> Result<Vec<Source>>
where
    F: Future<Output = Result<Value>>,
{
    let worker = &targets[0].worker;
    let sources = match worker.engine {
        Engine::Sglang => sglang(&ask("/server_info").await?, targets),
        Engine::Vllm => vllm(&ask("/kv_event_sources").await?, targets),
        Engine::Openai => bail!("only SGLang and vLLM publish them"),
    };
    let dial = |endpoint: &str| reachable(endpoint, worker.config.url.host());
    let resolve = |source: Source| {
        let replay_endpoint = source.replay_endpoint.as_deref().and_then(dial);
        Some(Source { endpoint: dial(&source.endpoint)?, replay_endpoint, ..source })
    };
    sources.and_then(|sources| sources.into_iter().map(resolve).collect()).context(TURNED_OFF)
}

fn sglang(info: &Value, targets: &[Target]) -> Option<Vec<Source>> {
    let range = PortRange::deserialize(&info["kv_events"]).ok()?;
    let source = |target: &Target| {
        let endpoint = |base: u16| Some(format!("tcp://{}:{}", range.endpoint_host, base.checked_add(target.local)?));
        let replay_endpoint = range.replay_endpoint_port_base.and_then(endpoint);
        Some(Source { endpoint: endpoint(range.endpoint_port_base)?, replay_endpoint, topic: range.topic.clone() })
    };
    targets.iter().map(source).collect()
}

fn vllm(sources: &Value, targets: &[Target]) -> Option<Vec<Source>> {
    let by_rank = BTreeMap::<i64, Source>::deserialize(sources).ok()?;
    // The config may number the ranks otherwise than the engine does.
    if by_rank.len() == targets.len() {
        return Some(by_rank.into_values().collect());
    }
    targets.iter().map(|target| by_rank.get(&target.rank()).cloned()).collect()
}

/// A wildcard or loopback address means the worker's own host.
fn reachable(endpoint: &str, worker_host: &str) -> Option<String> {
    let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_own = matches!(host, "*" | "localhost") || address.is_ok_and(|ip| ip.is_unspecified() || ip.is_loopback());
    Some(format!("tcp://{}:{}", if is_own { worker_host } else { host }, port.parse::<u16>().ok()?))
}
