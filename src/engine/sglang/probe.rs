//! What SGLang says of itself.

use serde_json::Value;

use super::load;
use crate::config::Role;
use crate::engine::pages::{Pages, ProbeError};
use crate::fleet::Description;

pub const OWNERS: &[&str] = &["sglang"];
/// SGLang's `/health` generates a token, while `/ready` only reads flags.
pub const HEALTH_PATHS: &[&str] = &["/ready"];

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
        None => load::read(pages).await.unwrap_or_default().kv_tokens,
    };
    Ok(Description {
        role,
        dp_size: Some(dp_size),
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

/// SGLang starts with a cache that is smaller than the model's context, and then refuses prompts that do not fit it.
fn context_tokens(listed: Option<u32>, info: &Value) -> Option<u32> {
    let context = listed.or(number(&info["context_length"]))?;
    let cache = number(&info["max_total_num_tokens"]).unwrap_or(context);
    Some(context.min(cache))
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}
