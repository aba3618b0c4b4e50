//! Everything that a decision reads, swapped as one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::{Value, json};

use super::retry_budget::RetryBudget;
use super::settings::Settings;
use super::tenants::Tenant;
use crate::config::Period;
use crate::error::{Refusal, excerpt};
use crate::fleet::Worker;
use crate::observe::PoolMetrics;
use crate::scheduler::{Pool, by_model};
use crate::upstream::Dialer;

pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// In order of name.
    pub pools: Vec<Arc<ServedPool>>,
    /// The positions of the pools that have each model, the strongest claim first.
    by_model: HashMap<String, Vec<usize>, foldhash::fast::RandomState>,
}

/// A pool, with what it takes to send its requests and count them.
pub struct ServedPool {
    pub pool: Arc<Pool>,
    /// The names that select it, each with its entry in `/v1/models`.
    pub models: BTreeMap<String, Value>,
    pub key: Option<Arc<str>>,
    pub dialer: Dialer,
    /// `timeouts.first_byte`, for a prefill leg that goes on after its attempt.
    pub first_byte: Period,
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
    fn can_take(&self, model: &str, tried: &[u64]) -> bool {
        let pool = &self.pool;
        let is_listed = pool.workers.iter().any(|worker| lists(worker, model));
        let fits = |worker: &Worker| worker.takes_work() && (!is_listed || lists(worker, model));
        let has_target = || pool.targets.iter().any(|target| fits(&target.worker) && !tried.contains(&target.id));
        pool.is_probing() || (pool.can_serve() && has_target())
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
            first_byte: self.first_byte,
            metrics,
            retries,
            discovery_errors,
            is_discovering: false,
        }
    }
}

/// Whether the worker reports this model, or the base of SGLang's `base:adapter`.
fn lists(worker: &Worker, model: &str) -> bool {
    let base = model.rsplit_once(':').map(|(base, _)| base);
    worker.models.iter().any(|card| card.id == model || Some(&*card.id) == base)
}

impl Snapshot {
    pub fn new(settings: Arc<Settings>, pools: Vec<Arc<ServedPool>>) -> Self {
        // Where pools share a name, the one that states it wins, then the default, then the first.
        let mut by_claim: Vec<_> = settings.config.pools.values().zip(&pools).enumerate().rev().collect();
        by_claim.sort_by_key(|(_, (stated, _))| (!stated.models.is_empty(), stated.default));
        let mut by_model = HashMap::<_, Vec<_>, _>::default();
        for (at, (_, served)) in by_claim.into_iter().rev() {
            served.models.keys().for_each(|name| by_model.entry(name.clone()).or_default().push(at));
        }
        Self { by_model, settings, pools }
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<ServedPool>> {
        Some(&self.pools[self.pools.binary_search_by(|served| (*served.pool.name).cmp(name)).ok()?])
    }

    pub fn pool_for(&self, model: Option<&str>) -> Result<&Arc<ServedPool>, Refusal> {
        self.untried_pool_for(model, &[])
    }

    /// Whether workers have reported models, and none this one.
    pub fn is_unknown(&self, model: &str) -> bool {
        let workers = || self.pools.iter().flat_map(|served| &served.pool.workers);
        by_model(&self.by_model, model).is_none()
            && (self.pools.len() > 1 || workers().any(|worker| !worker.models.is_empty()))
            && !workers().any(|worker| lists(worker, model))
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
        let choose = |claims: &Vec<usize>| {
            let able = claims.iter().find(|at| claims.len() == 1 || self.pools[**at].can_take(model, tried));
            &self.pools[*able.unwrap_or(&claims[0])]
        };
        by_model(&self.by_model, model).map(choose).ok_or_else(|| {
            let is_unheard = |served: &Arc<ServedPool>| served.models.is_empty() && !served.pool.can_serve();
            match self.pools.iter().any(is_unheard) {
                true => Refusal::unavailable(
                    "no_worker",
                    format!("No worker that is up has the model `{}`.", excerpt(model)),
                ),
                false => unknown_model(model),
            }
        })
    }

    /// The body of `/v1/models`, or of one model's entry.
    pub fn model_list(&self, only: Option<&str>, tenant: Option<&Tenant>) -> Result<Value, Refusal> {
        let mut cards: BTreeMap<_, _> =
            self.by_model.iter().map(|(name, at)| (name.as_str(), &self.pools[at[0]].models[name])).collect();
        if let Some(allowed) = tenant.and_then(|tenant| tenant.models.as_ref()) {
            cards.retain(|name, _| allowed.iter().any(|it| it == name));
        }
        match only {
            Some(model) => cards.get(model).map(|card| (*card).clone()).ok_or_else(|| unknown_model(model)),
            None => Ok(json!({"object": "list", "data": Vec::from_iter(cards.values())})),
        }
    }
}

fn unknown_model(model: &str) -> Refusal {
    Refusal::not_found("model_not_found", format!("The model `{}` does not exist.", excerpt(model)))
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
        let card = || json!({"id": name, "object": "model", "created": 0, "owned_by": "shunter"});
        reported.entry(name.clone()).or_insert_with(card);
    }
    reported
}
