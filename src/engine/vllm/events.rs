//! vLLM's cache events.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::engine::event::{ChatStyle, EventSource};
use crate::engine::event_array::ArrayLayout;
use crate::engine::pages::{Pages, ProbeError};
use crate::fleet::Target;

pub const CHAT_STYLE: ChatStyle =
    ChatStyle { part_separator: "\n", last_assistant_is_user: false, developer_is_system: true };

/// Events are arrays before 0.24.
pub struct VllmLayout;

impl ArrayLayout for VllmLayout {
    const STORED: &[&str] = &[
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
    ];
    const REMOVED: &[&str] = &["block_hashes", "medium", "group_idx"];
}

/// A source for each target, or `None` if the worker names none.
pub async fn sources(pages: &impl Pages, targets: &[Target]) -> Result<Option<Vec<EventSource>>, ProbeError> {
    let answer = pages.get("/kv_event_sources").await?.json();
    let Ok(by_rank) = BTreeMap::<i64, EventSource>::deserialize(&answer) else { return Ok(None) };
    // The config may number the ranks otherwise than the engine does.
    if by_rank.len() == targets.len() {
        return Ok(Some(by_rank.into_values().collect()));
    }
    Ok(targets.iter().map(|target| by_rank.get(&target.rank()).cloned()).collect())
}
