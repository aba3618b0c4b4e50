//! The `[tenants.NAME]` tables.

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret::Secrets;
use super::values;

/// A client of the gateway. Once there is one, every request needs a key.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TenantConfig {
    pub keys: Secrets,
    /// The names of the models that it may use. All if omitted.
    pub models: Option<Vec<String>>,
    /// May send the fields and headers that tune the engines, such as `priority`.
    #[serde(default)]
    pub trusted: bool,
    /// Requests past this many at once get 429.
    pub max_concurrent: Option<usize>,
    /// The requests that it may start in any 60 seconds.
    pub requests_per_minute: Option<NonZeroU64>,
    /// The tokens, of prompts and answers together, that it may use in any 60 seconds.
    pub tokens_per_minute: Option<NonZeroU64>,
    /// The tokens that it may use from one midnight in UTC to the next.
    pub tokens_per_day: Option<NonZeroU64>,
    /// Its part of a fleet that is full, against the other tenants' shares. 1 if omitted.
    #[serde(default, deserialize_with = "values::share")]
    pub share: Option<f64>,
    /// Tenants of one group share the engines' caches. Otherwise none do.
    pub cache_group: Option<String>,
}
