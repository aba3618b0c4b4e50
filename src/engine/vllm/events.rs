//! vLLM's cache events.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::engine::event::EventSource;
use crate::engine::pages::{Pages, ProbeError};
use crate::fleet::Target;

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
