//! Finds the names that a config lists and no worker serves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;

use super::prober::Prober;
use super::settings::Settings;
use super::snapshot::{Snapshot, covers};
use crate::config::{Config, PoolConfig};
use crate::error::suggestion;
use crate::upstream::{Dialer, Endpoint};

/// How long `check` waits for a worker, and how many of a pool's it asks.
const TIMEOUT: Duration = Duration::from_secs(2);
const ASKED_AT_MOST: usize = 256;

/// The models that each pool's workers list. A pool from which no list has come is absent.
pub struct Offers(BTreeMap<String, BTreeSet<String>>);

impl Offers {
    pub fn of(snapshot: &Snapshot) -> Self {
        Self::from_lists(snapshot.pools.iter().map(|served| {
            let cards = served.pool.workers.iter().flat_map(|worker| &worker.models);
            (served.pool.name.to_string(), cards.map(|card| card.id.clone()).collect())
        }))
    }

    /// Asks the workers that the file names, of the pools that `unserved` would look at.
    pub async fn ask(settings: &Settings) -> Self {
        let asked = settings.config.pools.iter().filter(|(name, _)| is_in_question(&settings.config, name));
        let lists = asked.map(async |(name, pool)| (name.clone(), ask_pool(settings, name, pool).await));
        Self::from_lists(join_all(lists).await.into_iter())
    }

    fn from_lists(lists: impl Iterator<Item = (String, BTreeSet<String>)>) -> Self {
        Self(lists.filter(|(_, models)| !models.is_empty()).collect())
    }

    /// The pools whose names could not be checked.
    pub fn unheard<'a>(&self, config: &'a Config) -> impl Iterator<Item = &'a String> {
        config.pools.keys().filter(|name| is_in_question(config, name) && !self.0.contains_key(*name))
    }

    /// A sentence for each name that is known not to be served.
    pub fn unserved(&self, config: &Config) -> Vec<String> {
        let mut sentences = Vec::new();
        for (key, pool, model) in pool_names(config) {
            if let Some(offered) = self.0.get(pool)
                && !offered.iter().any(|listed| covers(listed, model))
            {
                let near = suggestion(model, offered.iter().map(String::as_str));
                sentences.push(format!("{key} lists `{model}`, which no worker of pool {pool} serves{near}"));
            }
        }
        if self.unheard(config).next().is_some() {
            return sentences;
        }
        let reported = self.0.iter().filter(|(pool, _)| config.pools[*pool].hosted != Some(true));
        let stated = config.pools.values().flat_map(|pool| &pool.models);
        let known = Vec::from_iter(reported.flat_map(|(_, models)| models).chain(stated).chain(config.models.keys()));
        for (tenant, model) in tenant_names(config) {
            if !known.iter().any(|listed| covers(listed, model)) {
                let near = suggestion(model, known.iter().map(|name| name.as_str()));
                sentences.push(format!("tenants.{tenant} lists `{model}`, which no worker serves{near}"));
            }
        }
        sentences
    }
}

async fn ask_pool(settings: &Settings, name: &str, pool: &PoolConfig) -> BTreeSet<String> {
    let lists = pool.workers.iter().chain(&pool.dns).take(ASKED_AT_MOST).map(async |worker| {
        let dialer = Dialer { authorities: settings.worker_ca.clone(), timeout: TIMEOUT };
        let key = settings.worker_keys.get(name).cloned();
        Prober::with(Endpoint::new(worker.url.clone()), dialer, key, TIMEOUT).find_models().await
    });
    join_all(lists).await.iter().flatten().flat_map(|list| list.cards()).map(|card| card.id.clone()).collect()
}

fn is_in_question(config: &Config, pool: &str) -> bool {
    pool_names(config).any(|(_, named, _)| named == pool) || tenant_names(config).next().is_some()
}

/// Each model that the config expects of a pool, with the table that says so.
fn pool_names(config: &Config) -> impl Iterator<Item = (String, &str, &str)> {
    let stated = config.pools.iter().flat_map(|(name, pool)| {
        pool.models.iter().map(move |model| (format!("pools.{name}"), name.as_str(), model.as_str()))
    });
    let routed = config.models.iter().flat_map(|(name, public)| {
        public.entries().map(move |(_, _, pool, model)| (format!("models.{name}"), pool, model.unwrap_or(name)))
    });
    stated.chain(routed)
}

/// Each model that a tenant is allowed and that is not a public name, with that tenant.
fn tenant_names(config: &Config) -> impl Iterator<Item = (&String, &String)> {
    let allowed =
        config.tenants.iter().flat_map(|(name, it)| it.models.iter().flatten().map(move |model| (name, model)));
    allowed.filter(|(_, model)| !config.models.contains_key(*model))
}
