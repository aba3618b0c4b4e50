//! Which script is the request hook.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::{Config, ConfigError, Files, Source};
use crate::error::Diagnostic;
use crate::policy::{Hook, Policy};
use crate::scheduler::try_hook;

/// The one that `[hooks]` names, or else the one that the pools' policies define.
pub fn load(
    config: &Config,
    policies: &BTreeMap<String, Arc<Policy>>,
    source: &Source,
    files: &mut Files,
) -> Result<Option<Arc<Hook>>, Diagnostic> {
    let mut defined = policies.iter().filter_map(|(pool, policy)| Some((pool, policy.request_hook.as_ref()?)));
    if let Some(spec) = &config.hooks.on_request {
        let hook = Hook::load(spec, &config.hooks.params, files).map_err(|error| match error.position {
            Some(_) => error,
            None => source.locate(ConfigError::new(&["hooks", "on_request"], error)),
        })?;
        try_hook(&hook, config)?;
        for (_, unused) in defined.filter(|(_, other)| other.name() != hook.name()) {
            log::warn!(
                "the `on_request` of {} does not run, since `hooks.on_request` names {}",
                unused.name(),
                hook.name()
            );
        }
        return Ok(Some(hook.into()));
    }
    if !config.hooks.params.is_empty() {
        let message =
            "these are for the script that `hooks.on_request` names; a pool's script takes the pool's `params`";
        return Err(source.locate(ConfigError::new(&["hooks", "params"], message)));
    }
    let Some((pool, hook)) = defined.next() else { return Ok(None) };
    let params = |pool: &String| &config.pools[pool].params;
    if let Some((other, _)) = defined.find(|(other, its)| its.name() != hook.name() || params(other) != params(pool)) {
        let message = format!(
            "the pools `{pool}` and `{other}` each have an `on_request`, in different scripts or with different `params`; \
             only one can run before a pool is chosen, so name it in `hooks.on_request`"
        );
        return Err(source.locate(ConfigError::new(&["pools", other, "policy"], message)));
    }
    Ok(Some(hook.clone()))
}
