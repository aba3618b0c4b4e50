//! Everything that a decision reads, swapped as one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::{Value, json};

use super::names::PublicModel;
use super::retry_budget::RetryBudget;
use super::settings::Settings;
use super::tenants::Tenant;
use crate::clock;
use crate::config::{Config, PoolConfig, Rules};
use crate::error::{Refusal, excerpt};
use crate::fleet::{OutlierState, Target, Worker};
use crate::observe::PoolMetrics;
use crate::scheduler::{Pool, by_model};
use crate::upstream::Dialer;

pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// In order of name.
    pub pools: Vec<Arc<ServedPool>>,
    /// The `[models]` tables, whose names come before the workers' own.
    public: HashMap<String, Arc<PublicModel>, foldhash::fast::RandomState>,
    by_model: HashMap<String, Claims, foldhash::fast::RandomState>,
}

/// The pools that have one model.
struct Claims {
    model: Arc<str>,
    /// Their positions, the strongest claim first.
    pools: Vec<usize>,
}

/// How much is done to learn an answer's usage.
#[derive(Clone, Copy, PartialEq)]
pub enum Metering {
    /// Counts are picked out of the answer as it passes.
    Glance,
    /// The answer is parsed, so that nothing else in it passes for a count.
    Read,
    /// The worker is also asked for the usage of streams.
    Ask,
}

impl Metering {
    pub(super) fn of(config: &Config, pool: &PoolConfig) -> Self {
        let is_charged = !config.tenants.is_empty() || config.telemetry.access_log.is_some();
        match (pool.ask_usage, is_charged) {
            (Some(true), _) | (None, true) => Self::Ask,
            (Some(false), true) => Self::Read,
            (_, false) => Self::Glance,
        }
    }
}

/// A pool, with what it takes to send its requests and count them.
pub struct ServedPool {
    pub pool: Arc<Pool>,
    /// The names that select it, each with its entry in `/v1/models`.
    pub models: BTreeMap<String, Value>,
    pub key: Option<Arc<str>>,
    pub dialer: Dialer,
    pub rules: Arc<Rules>,
    /// Whether it is someone else's API.
    pub is_hosted: bool,
    pub metering: Metering,
    pub metrics: Arc<PoolMetrics>,
    pub retries: Arc<RetryBudget>,
    /// What is wrong with its DNS names and pods.
    pub discovery_errors: Vec<String>,
    pub(super) is_discovering: bool,
}

impl ServedPool {
    /// Whether a source of workers, or a worker, is still being asked for the first time.
    pub fn is_starting(&self) -> bool {
        self.is_discovering || self.pool.is_probing()
    }

    /// Whether a request for `model` could go to a target that is not among those `tried`.
    pub fn can_take(&self, model: &str, tried: &[u64]) -> bool {
        self.has_target(model, |target| !tried.contains(&target.id))
    }

    /// Whether a request for `model` could go to a target that is not ejected.
    pub fn is_healthy_for(&self, model: &str) -> bool {
        let fleet = &self.pool.state.fleet;
        self.has_target(model, |target| fleet.load(target, clock::now()).outlier_state != OutlierState::Ejected)
    }

    /// Whether its workers list models, and none of them this one.
    pub fn lacks(&self, model: &str) -> bool {
        let workers = &self.pool.workers;
        workers.iter().any(|worker| !worker.models.is_empty()) && !workers.iter().any(|worker| lists(worker, model))
    }

    /// The longest context that a worker has for `model`, if all of them say.
    pub fn context_tokens(&self, model: &str) -> Option<u32> {
        let mut workers = self.pool.workers.iter().filter(|worker| worker.takes_work() && lists(worker, model));
        let longest = workers.try_fold(0, |longest, worker| Some(worker.context_tokens?.max(longest)));
        longest.filter(|tokens| *tokens > 0)
    }

    fn has_target(&self, model: &str, suits: impl Fn(&Target) -> bool) -> bool {
        let pool = &self.pool;
        let is_listed = pool.workers.iter().any(|worker| lists(worker, model));
        let fits = |worker: &Worker| worker.takes_work() && (!is_listed || lists(worker, model));
        let has_target = pool.can_serve() && pool.targets.iter().any(|target| fits(&target.worker) && suits(target));
        has_target || pool.is_probing()
    }

    /// The same settings around other workers.
    #[cfg(test)]
    pub fn around(&self, pool: Arc<Pool>) -> Self {
        let (metrics, retries, dialer) = (self.metrics.clone(), self.retries.clone(), self.dialer.clone());
        let (models, discovery_errors) = Default::default();
        Self {
            pool,
            models,
            key: None,
            dialer,
            rules: self.rules.clone(),
            is_hosted: false,
            metering: self.metering,
            metrics,
            retries,
            discovery_errors,
            is_discovering: false,
        }
    }
}

/// Whether the worker reports this model, or the base of SGLang's `base:adapter`.
fn lists(worker: &Worker, model: &str) -> bool {
    worker.models.iter().any(|card| covers(&card.id, model))
}

/// Whether a `listed` name is `model`, or its base.
pub(super) fn covers(listed: &str, model: &str) -> bool {
    listed == model || model.rsplit_once(':').is_some_and(|(base, _)| base == listed)
}

impl Snapshot {
    pub fn new(settings: Arc<Settings>, pools: Vec<Arc<ServedPool>>) -> Self {
        // Where pools share a name, the one that states it wins, then the default, then the first.
        let mut by_claim: Vec<_> = settings.config.pools.values().zip(&pools).enumerate().rev().collect();
        by_claim.sort_by_key(|(_, (stated, _))| (!stated.models.is_empty(), stated.default));
        let mut by_model = HashMap::<_, _, _>::default();
        for (at, (_, served)) in by_claim.into_iter().rev() {
            for name in served.models.keys() {
                let unclaimed = || Claims { model: name.as_str().into(), pools: Vec::new() };
                by_model.entry(name.clone()).or_insert_with(unclaimed).pools.push(at);
            }
        }
        let public = settings.config.models.iter();
        let public = public.map(|(name, stated)| (name.clone(), PublicModel::new(name, stated).into())).collect();
        Self { public, by_model, settings, pools }
    }

    pub fn public(&self, name: &str) -> Option<&Arc<PublicModel>> {
        self.public.get(name)
    }

    /// The name under which a pool has this model, if one does.
    pub fn listed_name(&self, model: &str) -> Option<&Arc<str>> {
        by_model(&self.by_model, model).map(|claims| &claims.model)
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<ServedPool>> {
        Some(&self.pools[self.pools.binary_search_by(|served| (*served.pool.name).cmp(name)).ok()?])
    }

    pub fn pool_for(&self, model: Option<&str>) -> Result<&Arc<ServedPool>, Refusal> {
        self.untried_pool_for(model, &[])
    }

    /// Whether workers have reported models, and none this one.
    pub fn is_unknown(&self, model: &str) -> bool {
        let workers = || self.own_pools().flat_map(|served| &served.pool.workers);
        by_model(&self.by_model, model).is_none()
            && (self.pools.len() > 1 || workers().any(|worker| !worker.models.is_empty()))
            && !workers().any(|worker| lists(worker, model))
    }

    /// The pools that are not hosted APIs.
    pub fn own_pools(&self) -> impl Iterator<Item = &Arc<ServedPool>> {
        self.pools.iter().filter(|served| !served.is_hosted)
    }

    /// Of the pools that have a model, the first that can serve it apart from the targets `tried`, or else the first.
    pub fn untried_pool_for(&self, model: Option<&str>, tried: &[u64]) -> Result<&Arc<ServedPool>, Refusal> {
        if let [lone] = &self.pools[..] {
            return Ok(lone);
        }
        let Some(model) = model else {
            let default = self.settings.config.pools.values().position(|pool| pool.default);
            return default.map(|at| &self.pools[at]).ok_or_else(|| Refusal::invalid("The request needs a `model`."));
        };
        let choose = |Claims { pools, .. }: &Claims| {
            let able = pools.iter().find(|at| pools.len() == 1 || self.pools[**at].can_take(model, tried));
            *able.unwrap_or(&pools[0])
        };
        if let Some(at) = by_model(&self.by_model, model).map(choose) {
            return Ok(&self.pools[at]);
        }
        if self.pools.iter().any(|served| served.models.is_empty() && !served.pool.can_serve()) {
            let message = format!("No worker that is up has the model `{}`.", excerpt(model));
            return Err(Refusal::unavailable("no_worker", message));
        }
        Err(unknown_model(model))
    }

    /// The body of `/v1/models`, or of one model's entry.
    pub fn model_list(&self, only: Option<&str>, tenant: Option<&Tenant>) -> Result<Value, Refusal> {
        let own = self.by_model.iter().map(|(name, claims)| (name, self.pools[claims.pools[0]].models[name].clone()));
        let public = self.public.iter().map(|(name, model)| (name, self.public_card(model)));
        let is_allowed = |name| tenant.and_then(|tenant| tenant.models.as_ref()).is_none_or(|all| all.contains(name));
        let is_wanted = |name: &String| only.is_none_or(|only| only == name);
        let mut cards = BTreeMap::new();
        cards.extend(own.chain(public).filter(|(name, _)| is_allowed(*name) && is_wanted(name)));
        match only {
            Some(model) => cards.into_values().next().ok_or_else(|| unknown_model(model)),
            None => Ok(json!({"object": "list", "data": Vec::from_iter(cards.into_values())})),
        }
    }

    /// A public name's entry tells nothing of the models behind it, but for the context that all its routes have.
    fn public_card(&self, model: &PublicModel) -> Value {
        let mut card = stated_card(&model.name);
        let contexts = model.routes().map(|route| self.pool(&route.pool)?.context_tokens(&route.model));
        if let Some(tokens) = contexts.min().flatten() {
            card["max_model_len"] = tokens.into();
        }
        card
    }
}

fn stated_card(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "shunter"})
}

pub fn unknown_model(model: &str) -> Refusal {
    Refusal::not_found("model_not_found", format!("The model `{}` does not exist.", excerpt(model)))
}

/// The models that select a hosted API. What it lists does not, or any client could spend its key on any model.
pub(super) fn hosted_models(stated: &[String]) -> BTreeMap<String, Value> {
    stated.iter().map(|name| (name.clone(), stated_card(name))).collect()
}

/// The models that select `pool`: those stated, or else those reported.
pub(super) fn models(pool: &Pool, stated: &[String], former: Option<&ServedPool>) -> BTreeMap<String, Value> {
    let mut reported = BTreeMap::new();
    for model in pool.workers.iter().flat_map(|worker| &worker.models) {
        reported.entry(model.id.clone()).or_insert_with(|| model.card.clone());
    }
    // New workers are taken to serve what the old ones did, until they say.
    if let Some(former) = former.filter(|_| pool.is_probing() || (reported.is_empty() && !pool.can_serve())) {
        reported = former.models.clone().into_iter().chain(reported).collect();
    }
    if stated.is_empty() {
        return reported;
    }
    // An adapter goes wherever its base model does.
    reported.retain(|name, card| stated.iter().any(|stated| stated == name || card["parent"] == **stated));
    for name in stated {
        reported.entry(name.clone()).or_insert_with(|| stated_card(name));
    }
    reported
}
