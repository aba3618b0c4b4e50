//! The `[hooks]` table.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

/// Scripts that run for every request, whatever its pool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    /// The script whose `on_request` runs before a pool is chosen: a path from this file, or a shipped script's name.
    pub on_request: Option<String>,
    /// Values for the script's `param(name, default)` calls.
    pub params: BTreeMap<String, serde_json::Value>,
}
