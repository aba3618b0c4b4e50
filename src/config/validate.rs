//! The rules of a config that its types cannot express.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use super::{Config, ConfigError, Engine, ModelConfig, PoolConfig, Role};
use crate::error::suggestion;

const BUDGETS: RangeInclusive<f64> = 0.0..=10.0;
const BUDGET_RULE: &str = "the budget is between 0 and 10";

impl Config {
    pub fn validate(&self) -> Result<(), ConfigError> {
        if self.pools.is_empty() {
            return Err(ConfigError::new(&["pools"], "there is no pool; add a [pools.NAME] table with its workers"));
        }
        // Metrics keep the empty name for requests that reach no pool.
        if self.pools.contains_key("") {
            return Err(ConfigError::new(&["pools", ""], "a pool needs a name"));
        }
        if !BUDGETS.contains(&self.retries.budget) {
            return Err(ConfigError::new(&["retries", "budget"], BUDGET_RULE));
        }
        if self.limits.body.bytes() > self.limits.buffered.bytes() {
            return Err(ConfigError::new(&["limits"], format!("`body` is over `buffered` ({})", self.limits.buffered)));
        }
        if self.kubernetes.token.is_some() && self.kubernetes.url.as_ref().is_some_and(|url| !url.is_tls()) {
            return Err(ConfigError::new(&["kubernetes", "url"], "a token is only sent over https"));
        }
        let mut owners = HashMap::new();
        for (name, pool) in &self.pools {
            let config_error = |key, message| ConfigError::new(&["pools", name, key], message);
            let models = pool.models.iter().map(|model| ("models", format!("the model `{model}`")));
            let paths = pool.passthrough.iter().map(|path| ("passthrough", format!("the path `{path}`")));
            for (key, claim) in models.chain(paths).chain(pool.default.then(|| ("default", "`default`".into()))) {
                if let Some(other) = owners.insert(claim.clone(), name).filter(|other| *other != name) {
                    return Err(config_error(key, format!("{claim} already belongs to pool `{other}`")));
                }
            }
            let exposed = self.tenants.is_empty() && !self.server.listen.ip().is_loopback();
            if exposed && pool.api_key.is_some() && !pool.allow_anonymous {
                let message =
                    "anyone who reaches the gateway could use this key; add a tenant, or set `allow_anonymous`";
                return Err(config_error("api_key", message.into()));
            }
            pool.validate(name)?;
        }
        self.models.iter().try_for_each(|(name, model)| model.validate(name, self))
    }
}

impl ModelConfig {
    fn validate(&self, name: &str, config: &Config) -> Result<(), ConfigError> {
        let config_error = |key, message: &str| Err(ConfigError::new(&["models", name, key], message));
        if name.is_empty() {
            return config_error("routes", "a model needs a name");
        }
        if self.routes.iter().all(|route| route.weight == Some(0.0)) {
            return config_error("routes", &format!("model `{name}` needs a route whose weight is above 0"));
        }
        if self.spill_after.is_some() && self.fallbacks.is_empty() {
            return config_error("spill_after", "there is nowhere to spill to; add `fallbacks`");
        }
        let mut listed = HashSet::new();
        for (key, position, pool, model) in self.entries() {
            let message = if !config.pools.contains_key(pool) {
                format!("there is no pool `{pool}`{}", suggestion(pool, config.pools.keys().map(String::as_str)))
            } else if model == Some("") {
                "`model` is empty; leave it out to ask for the public name".into()
            } else if !listed.insert((key, pool, model.unwrap_or(name))) {
                "this pool and model are listed twice".into()
            } else {
                continue;
            };
            return Err(ConfigError::new(&["models", name, key, &position.to_string()], message));
        }
        Ok(())
    }
}

impl PoolConfig {
    fn validate(&self, name: &str) -> Result<(), ConfigError> {
        let config_error = |key, message: &str| Err(ConfigError::new(&["pools", name, key], message));
        let listed = self.workers.iter().chain(&self.dns).map(|worker| worker.role);
        let roles = listed.chain(self.kubernetes.iter().map(|pods| pods.role));
        let roles: Vec<_> = roles.chain(self.registration.then_some(None)).collect();
        let has = |role| roles.contains(&Some(role));
        if roles.is_empty() {
            let remedy = "give it `workers`, `dns`, `kubernetes` or `registration`";
            return config_error("workers", &format!("pool `{name}` has no workers; {remedy}"));
        }
        if !roles.contains(&None) && has(Role::Prefill) != has(Role::Decode) {
            return config_error("workers", "prefill and decode workers only serve together; this pool has one kind");
        }
        if self.stated_engine() == Some(Engine::Openai) && (has(Role::Prefill) || has(Role::Decode)) {
            return config_error("engine", "prefill and decode workers need the engine `sglang` or `vllm`");
        }
        if self.hosted == Some(true) && self.engine.is_some_and(|engine| engine != Engine::Openai) {
            return config_error("engine", "a hosted API has the engine `openai`");
        }
        if self.candidate.as_ref().is_some_and(|candidate| !(0.0..=1.0).contains(&candidate.share)) {
            let message = "the share is from 0 to 1, such as 0.1 for a tenth of the conversations";
            return Err(ConfigError::new(&["pools", name, "candidate", "share"], message));
        }
        if self.retries.budget.is_some_and(|budget| !BUDGETS.contains(&budget)) {
            return config_error("retries", BUDGET_RULE);
        }
        if self.connector.is_some() && self.engine.is_some_and(|engine| engine != Engine::Vllm) {
            return config_error("connector", "only vLLM has a connector");
        }
        if self.passthrough.iter().any(|path| !path.starts_with('/') || path.contains(['*', '?'])) {
            return config_error("passthrough", "expected exact paths, such as \"/v1/audio/transcriptions\"");
        }
        if self.kubernetes.iter().any(|pods| pods.selector.trim().is_empty()) {
            return config_error("kubernetes", "an empty selector would make a worker of every pod");
        }
        let lone_replay_port = "a replay port needs the port of the events beside it";
        if self.cache_events.as_ref().is_some_and(|events| events.replay_port.is_some() && events.port.is_none()) {
            return config_error("cache_events", lone_replay_port);
        }
        for (key, workers) in [("workers", &self.workers), ("dns", &self.dns)] {
            if workers.iter().any(|worker| worker.events_replay_port.is_some() && worker.events_port.is_none()) {
                return config_error(key, lone_replay_port);
            }
            let mut urls = HashSet::new();
            if let Some(index) = workers.iter().position(|worker| !urls.insert(&worker.url)) {
                let message = format!("{} is listed twice", workers[index].url);
                return Err(ConfigError::new(&["pools", name, key, &index.to_string(), "url"], message));
            }
        }
        Ok(())
    }
}
