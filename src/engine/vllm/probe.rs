//! What vLLM says of itself.

use std::collections::BTreeMap;

use serde_json::Value;

use super::load;
use super::version::capabilities;
use crate::engine::pages::{Pages, ProbeError};
use crate::engine::version::{self, Version};
use crate::fleet::Description;

pub const OWNERS: &[&str] = &["vllm", "vllm-frontend-rs"];
pub const HEALTH_PATHS: &[&str] = &["/health"];

/// Completes what the list of models has told.
pub async fn describe(pages: &impl Pages, listed: Description) -> Result<Description, ProbeError> {
    let (metrics, version) = futures::join!(load::fetch(pages), pages.get("/version"));
    let readings = load::read(&metrics?)?;
    let version = match version {
        Ok(page) => version::text(&page.json()["version"]),
        // A proxy before the engine may keep this route closed.
        Err(ProbeError::KeyRefused | ProbeError::NotReady(_)) => None,
        Err(error) => return Err(error),
    };
    Ok(Description {
        capabilities: capabilities(Version::of(version.as_deref())),
        version,
        dp_size: u16::try_from(readings.ranks.len()).ok().filter(|size| *size > 0),
        dp_start_rank: readings.ranks.first().copied(),
        kv_tokens: readings.kv_tokens,
        ..listed
    })
}

/// Mooncake's id for each rank, from a prefill worker's bootstrap server.
pub async fn engine_ids(bootstrap: &impl Pages) -> Result<Vec<String>, ProbeError> {
    let not_ready =
        |cause: &dyn std::fmt::Display| ProbeError::NotReady(format!("its Mooncake bootstrap server: {cause}"));
    let answer = match bootstrap.get("/query").await {
        Ok(page) => page.json(),
        // The worker itself is within reach, so these must not count as its death.
        Err(error @ (ProbeError::Connect(_) | ProbeError::NotReady(_))) => return Err(not_ready(&error)),
        Err(error) => return Err(error),
    };
    let entry = |(rank, entry): (&String, &Value)| Some((rank.parse().ok()?, entry["engine_id"].as_str()?.into()));
    let ids: BTreeMap<u32, String> = answer.as_object().into_iter().flatten().filter_map(entry).collect();
    if ids.is_empty() {
        return Err(not_ready(&"it lists no engine"));
    }
    Ok(ids.into_values().collect())
}
