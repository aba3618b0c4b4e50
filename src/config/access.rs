//! The `[access]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret::Secret;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// Guards the admin listener, and is required beyond loopback. `SHUNTER_ADMIN_TOKEN` if omitted.
    pub admin_token: Option<Secret>,
    /// Names the worker in `x-shunter-worker` and its rank in `x-shunter-rank` on each answer.
    pub show_workers: bool,
}
