//! Where each engine publishes its cache events, and how they are read.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::event::{CacheEvent, EventSource};
use super::pages::Pages;
use super::{sglang, vllm};
use crate::config::Engine;
use crate::fleet::Target;

const TURNED_OFF: &str = "it publishes none over TCP; start it with --kv-events-config";

/// Finds a source for each of one worker's targets.
pub async fn sources(pages: &impl Pages, targets: &[Target]) -> Result<Vec<EventSource>> {
    let worker = &targets[0].worker;
    let sources = match worker.engine {
        Engine::Sglang => sglang::events::sources(pages, targets).await?,
        Engine::Vllm => vllm::events::sources(pages, targets).await?,
        Engine::Openai => bail!("only SGLang and vLLM publish them"),
    };
    let dial = |endpoint: &str| reachable(endpoint, worker.config.url.host());
    let resolve = |source: EventSource| {
        let replay_endpoint = source.replay_endpoint.as_deref().and_then(dial);
        Some(EventSource { endpoint: dial(&source.endpoint)?, replay_endpoint, ..source })
    };
    sources.and_then(|sources| sources.into_iter().map(resolve).collect()).context(TURNED_OFF)
}

/// A wildcard or loopback address means the worker's own host.
fn reachable(endpoint: &str, worker_host: &str) -> Option<String> {
    let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_own = matches!(host, "*" | "localhost") || address.is_ok_and(|ip| ip.is_unspecified() || ip.is_loopback());
    Some(format!("tcp://{}:{}", if is_own { worker_host } else { host }, port.parse::<u16>().ok()?))
}

/// Reads a batch. It gives no cause of failure, since that could quote a prompt's tokens.
pub fn decode(payload: &[u8]) -> Option<Vec<CacheEvent>> {
    #[derive(Deserialize)]
    struct Payload(IgnoredAny, Vec<CacheEvent>, #[serde(default)] IgnoredAny);

    let Payload(_time, events, _rank) = rmp_serde::from_slice(payload).ok()?;
    Some(events)
}
