//! The `[models.NAME]` tables.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{Period, weight};

/// A public name for one or more models.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    /// Where its requests go, by weight. A conversation stays with one.
    pub routes: Vec<RouteConfig>,
    /// Where a request goes, in order, if its route has no worker, fails before a token, or is too short for it.
    #[serde(default)]
    pub fallbacks: Vec<FallbackConfig>,
    /// A request also goes to a fallback after this long in its route's queue.
    pub spill_after: Option<Period>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteConfig {
    pub pool: String,
    /// The name that the worker is asked for. The public name if omitted.
    pub model: Option<String>,
    /// Its part of the conversations, against the other routes' weights. 1 if omitted.
    #[serde(default, deserialize_with = "weight")]
    pub weight: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FallbackConfig {
    pub pool: String,
    /// The name that the worker is asked for. The public name if omitted.
    pub model: Option<String>,
}

impl ModelConfig {
    /// The key, the position, the pool and the stated model of each route and fallback.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, usize, &str, Option<&str>)> {
        let routes = self.routes.iter().enumerate().map(|(at, it)| ("routes", at, &*it.pool, it.model.as_deref()));
        let fallbacks = self.fallbacks.iter().enumerate();
        routes.chain(fallbacks.map(|(at, it)| ("fallbacks", at, &*it.pool, it.model.as_deref())))
    }
}
