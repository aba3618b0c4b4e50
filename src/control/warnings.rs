//! What `check` says of a script that loads, but is likely to go wrong in service.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::settings::Settings;
use crate::config::{Config, PoolConfig};
use crate::error::{nearest, suggestion};
use crate::policy::Policy;
use crate::scheduler::{hook_weaknesses, weaknesses};

/// The parameters of shipped policies that hold nothing but tenants' names.
const OF_TENANTS: [&str; 2] = ["pinned", "shares"];

impl Settings {
    pub fn warnings(&self) -> Vec<String> {
        let config = &self.config;
        let mut warnings = Vec::new();
        for (name, pool) in &config.pools {
            let policy = &self.policies[name];
            warnings.extend(policy_warnings(policy, config, pool));
            warnings
                .extend(unknown_tenants(policy, &pool.params, config).map(|words| format!("pools.{name}: {words}")));
            if let Some((candidate, stated)) = policy.candidate.as_ref().zip(pool.candidate.as_ref()) {
                warnings.extend(policy_warnings(&candidate.policy, config, pool));
                let unknown = unknown_tenants(&candidate.policy, &stated.params, config);
                warnings.extend(unknown.map(|words| format!("pools.{name}.candidate: {words}")));
            }
        }
        warnings.extend(self.hook.iter().flat_map(|hook| hook_weaknesses(hook, config)).map(|it| it.to_string()));
        warnings.sort();
        warnings.dedup();
        warnings
    }
}

pub fn policy_warnings(policy: &Arc<Policy>, config: &Config, pool: &PoolConfig) -> Vec<String> {
    weaknesses(policy, config, pool).iter().map(ToString::to_string).collect()
}

/// A name in a parameter is taken for a tenant's if it is like one, or stands beside one.
fn unknown_tenants(policy: &Policy, params: &BTreeMap<String, Value>, config: &Config) -> impl Iterator<Item = String> {
    let tenants = || config.tenants.keys().map(String::as_str);
    let mut sentences = Vec::new();
    for (param, value) in params.iter().filter(|_| policy.reads_tenant && !config.tenants.is_empty()) {
        let names = match value {
            Value::Object(map) => Vec::from_iter(map.keys().map(String::as_str)),
            Value::Array(list) => list.iter().filter_map(Value::as_str).collect(),
            _ => continue,
        };
        let (known, unknown): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| config.tenants.contains_key(*name));
        let is_of_tenants = !known.is_empty() || OF_TENANTS.contains(&param.as_str());
        for name in unknown.into_iter().filter(|name| is_of_tenants || nearest(name, tenants()).is_some()) {
            sentences.push(format!("`{param}` names `{name}`, which is no tenant{}", suggestion(name, tenants())));
        }
    }
    sentences.into_iter()
}
