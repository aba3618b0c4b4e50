//! What a pod says of its worker.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::config::{PodPort, Pods, WorkerConfig};

/// A label or annotation `shunter/dp-size` sets the worker's `dp_size`, and so on.
const PREFIX: &str = "shunter/";
/// What SGLang's router reads, and so what existing charts set.
const SGLANG_BOOTSTRAP_PORT: &str = "sglang.ai/bootstrap-port";

/// `None` before the pod has an address, and once it has ended, when its address may be another's.
pub fn address(pod: &Value, stated: &Pods) -> Result<Option<SocketAddr>> {
    let status = &pod["status"];
    let has_ended = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"));
    let Some(ip) = status["podIP"].as_str().filter(|_| !has_ended) else { return Ok(None) };
    Ok(Some(SocketAddr::new(ip.parse()?, port(pod, &stated.port)?)))
}

/// The start of the name that a pod shares with the others of its Deployment or set, through every rollout.
pub fn workload(pod: &Value) -> Option<String> {
    let prefix = pod["metadata"]["generateName"].as_str()?.trim_end_matches('-');
    let hash = pod["metadata"]["labels"]["pod-template-hash"].as_str().unwrap_or_default();
    Some(prefix.strip_suffix(hash).unwrap_or(prefix).into())
}

pub fn worker(pod: &Value, address: SocketAddr, stated: &Pods) -> Result<WorkerConfig> {
    let metadata = &pod["metadata"];
    let status = &pod["status"];
    let mut keys = Map::new();
    for (name, text) in entries(&metadata["labels"]).chain(entries(&metadata["annotations"])) {
        let value = || serde_json::from_str(text).unwrap_or_else(|_| text.into());
        if let Some(key) = name.strip_prefix(PREFIX) {
            keys.insert(key.replace('-', "_"), value());
        } else if name == SGLANG_BOOTSTRAP_PORT {
            keys.entry("bootstrap_port").or_insert_with(value);
        }
    }
    keys.insert("url".into(), format!("http://{address}").into());
    let mut worker = WorkerConfig::deserialize(keys).context("its `shunter/` labels and annotations")?;

    let is_ready = items(&status["conditions"]).any(|is| is["type"] == "Ready" && is["status"] == "True");
    worker.drain |= !is_ready || !metadata["deletionTimestamp"].is_null();
    worker.role = stated.role.or(worker.role);
    let labels = metadata["name"].as_str().map(|name| ("pod", name)).into_iter().chain(entries(&metadata["labels"]));
    worker.labels.extend(labels.map(|(name, value)| (name.into(), value.into())));
    Ok(worker)
}

fn port(pod: &Value, port: &PodPort) -> Result<u16> {
    match port {
        PodPort::Number(number) => Ok(*number),
        PodPort::Name(name) => {
            let sidecars = items(&pod["spec"]["initContainers"]).filter(|init| init["restartPolicy"] == "Always");
            let mut ports = items(&pod["spec"]["containers"]).chain(sidecars).flat_map(|it| items(&it["ports"]));
            let named = ports.find(|port| port["name"] == **name);
            Ok(u16::deserialize(&named.with_context(|| format!("it has no port named `{name}`"))?["containerPort"])?)
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    map.as_object().into_iter().flatten().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)))
}
