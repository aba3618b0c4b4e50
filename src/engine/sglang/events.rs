//! SGLang's cache events.

use serde::Deserialize;

use super::probe::server_info;
use crate::engine::event::EventSource;
use crate::engine::pages::{Pages, ProbeError};
use crate::fleet::Target;

/// The ports of the first rank, from which those of the others count up.
#[derive(Deserialize)]
struct PortRange {
    endpoint_host: String,
    endpoint_port_base: u16,
    replay_endpoint_port_base: Option<u16>,
    #[serde(default)]
    topic: String,
}

/// A source for each target, or `None` if the worker names none.
pub async fn sources(pages: &impl Pages, targets: &[Target]) -> Result<Option<Vec<EventSource>>, ProbeError> {
    let Ok(range) = PortRange::deserialize(&server_info(pages).await?["kv_events"]) else { return Ok(None) };
    let source = |target: &Target| {
        let endpoint = |base: u16| Some(format!("tcp://{}:{}", range.endpoint_host, base.checked_add(target.local)?));
        let replay_endpoint = range.replay_endpoint_port_base.and_then(endpoint);
        Some(EventSource { endpoint: endpoint(range.endpoint_port_base)?, replay_endpoint, topic: range.topic.clone() })
    };
    Ok(targets.iter().map(source).collect())
}
