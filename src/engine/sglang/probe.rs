//! What SGLang says of itself.

use std::collections::BTreeMap;

use serde_json::Value;

use super::load;
use super::version::capabilities;
use crate::config::{Role, WorkerUrl};
use crate::engine::pages::{Pages, ProbeError};
use crate::engine::version::{self, Version};
use crate::fleet::Description;

pub const OWNERS: &[&str] = &["sglang"];
/// `/ready` only reads flags, and came with 0.5.20. `/health` generates a token if the engine is idle.
pub const HEALTH_PATHS: &[&str] = &["/ready", SELF_TEST_PATH];
/// Only a call to this route sets or clears the flag by which `/ready` tells of a hung scheduler.
pub const SELF_TEST_PATH: &str = "/health";

/// Each listener costs a task and a check a second.
const MAX_LISTENERS: usize = 1024;

/// Completes what the list of models has told.
pub async fn describe(pages: &impl Pages, listed: Description) -> Result<Description, ProbeError> {
    let (info, model_info) = futures::try_join!(server_info(pages), pages.get("/model_info"))?;
    // Roles can be switched while running, which only `/model_info` shows.
    let role = match model_info.json()["disaggregation_mode"].as_str().or(info["disaggregation_mode"].as_str()) {
        Some("prefill") => Role::Prefill,
        Some("decode") => Role::Decode,
        _ => Role::Regular,
    };
    let size = |key| info[key].as_u64().unwrap_or(1).max(1);
    let dp_size = size("dp_size").saturating_mul(size("attn_dp_size"));
    let dp_size = dp_size.try_into().map_err(|_| ProbeError::Broken(format!("it reports {dp_size} ranks")))?;
    let kv_tokens = match info["max_total_num_tokens"].as_u64() {
        Some(tokens) => Some(tokens),
        None => load::read(pages, &listed).await.unwrap_or_default().kv_tokens,
    };
    let listeners = listeners(&info, pages.url());
    let own_rank = || {
        let by_port = listeners.iter().find(|(_, url)| url.port() == pages.url().port());
        number(&info["dp_rank"]).or(by_port.map(|(rank, _)| *rank))
    };
    let own_rank = if listeners.is_empty() { None } else { own_rank() };
    let version = version::text(&info["version"]);
    Ok(Description {
        capabilities: capabilities(Version::of(version.as_deref())),
        version,
        role,
        dp_size: Some(if listeners.is_empty() { dp_size } else { 1 }),
        dp_start_rank: Some(own_rank.unwrap_or(0)),
        listeners,
        bootstrap_port: number(&info["disaggregation_bootstrap_port"]),
        kv_tokens,
        context_tokens: context_tokens(listed.context_tokens, &info),
        ..listed
    })
}

/// The launch settings. The route had another name before 0.5.6.
pub async fn server_info(pages: &impl Pages) -> Result<Value, ProbeError> {
    match pages.get("/server_info").await?.json() {
        Value::Null => Ok(pages.get("/get_server_info").await?.json()),
        info => Ok(info),
    }
}

/// The Rust front end has a listener for each rank, which serves that rank alone.
fn listeners(info: &Value, own: &WorkerUrl) -> BTreeMap<u32, WorkerUrl> {
    let entries = info["dp_listeners"].as_array().filter(|entries| (2..=MAX_LISTENERS).contains(&entries.len()));
    let listener =
        |entry: &Value| Some((number(&entry["dp_rank"])?, own.sibling(&entry["url"].as_str()?.parse().ok()?)?));
    entries.into_iter().flatten().filter_map(listener).collect()
}

/// SGLang starts with a cache that is smaller than the model's context, and then refuses prompts that do not fit it.
fn context_tokens(listed: Option<u32>, info: &Value) -> Option<u32> {
    let context = listed.or(number(&info["context_length"]))?;
    let cache = number(&info["max_total_num_tokens"]).unwrap_or(context);
    Some(context.min(cache))
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}
