//! Where each engine publishes its cache events, and how they are read.

use anyhow::{Context, Result, bail};

use super::event::{CacheEvent, ChatStyle, EventSource};
use super::event_array::decode as decode_with;
use super::pages::Pages;
use super::{sglang, vllm};
use crate::config::{CacheEvents, Engine};
use crate::fleet::Target;

const NO_SOURCE: &str = "it names no publisher on TCP; start it with --kv-events-config, and for SGLang before 0.5.13 \
    or vLLM before 0.31 state `cache_events.port` too";

/// Finds a source for each of one worker's targets.
pub async fn sources(pages: &impl Pages, targets: &[Target], stated: &CacheEvents) -> Result<Vec<EventSource>> {
    let worker = &targets[0].worker;
    let of_worker = worker.config.events_port.map(|port| (port, worker.config.events_replay_port));
    let ports = of_worker.or(stated.port.map(|port| (port, stated.replay_port)));
    let sources = match (worker.engine, ports) {
        (Engine::Openai, _) => bail!("only SGLang and vLLM publish them"),
        (Engine::Sglang | Engine::Vllm, Some((port, replay_port))) => {
            targets.iter().map(|target| EventSource::of_rank(target.engine_rank(), "*", port, replay_port)).collect()
        }
        (Engine::Sglang, None) => sglang::events::sources(pages, targets).await?,
        (Engine::Vllm, None) => vllm::events::sources(pages, targets).await?,
    };
    let reachable = |endpoint: &str| {
        let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
        Some(format!("tcp://{}:{}", worker.config.url.resolve_host(host), port.parse::<u16>().ok()?))
    };
    let resolve = |source: EventSource| {
        let replay_endpoint = source.replay_endpoint.as_deref().and_then(reachable);
        Some(EventSource { endpoint: reachable(&source.endpoint)?, replay_endpoint, ..source })
    };
    sources.and_then(|sources| sources.into_iter().map(resolve).collect()).context(NO_SOURCE)
}

/// Reads a batch, or gives `None` if it is unreadable.
pub fn decode(engine: Engine, payload: &[u8]) -> Option<Vec<CacheEvent>> {
    match engine {
        Engine::Sglang => decode_with::<sglang::events::SglangLayout>(payload),
        Engine::Vllm => decode_with::<vllm::events::VllmLayout>(payload),
        Engine::Openai => None,
    }
}

pub fn chat_style(engine: Engine) -> ChatStyle {
    match engine {
        Engine::Sglang => sglang::events::CHAT_STYLE,
        Engine::Vllm => vllm::events::CHAT_STYLE,
        Engine::Openai => ChatStyle { part_separator: "\n", last_assistant_is_user: false, developer_is_system: false },
    }
}
