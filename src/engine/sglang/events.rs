//! SGLang's cache events.

use serde::Deserialize;

use super::probe::server_info;
use crate::engine::event::{ChatStyle, EventSource};
use crate::engine::event_array::ArrayLayout;
use crate::engine::pages::{Pages, ProbeError};
use crate::fleet::Target;

pub const CHAT_STYLE: ChatStyle =
    ChatStyle { part_separator: " ", last_assistant_is_user: true, developer_is_system: false };

/// Events are arrays before 0.5.20.
pub struct SglangLayout;

impl ArrayLayout for SglangLayout {
    const STORED: &[&str] =
        &["block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "metadata"];
    const REMOVED: &[&str] = &["block_hashes", "medium"];
}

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
    let PortRange { endpoint_host, endpoint_port_base, replay_endpoint_port_base, topic } = range;
    let source = |target: &Target| {
        let source =
            EventSource::of_rank(target.engine_rank(), &endpoint_host, endpoint_port_base, replay_endpoint_port_base)?;
        Some(EventSource { topic: topic.clone(), ..source })
    };
    Ok(targets.iter().map(source).collect())
}
