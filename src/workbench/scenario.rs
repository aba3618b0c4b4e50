//! Divides a trace among a config's pools, as the gateway would, and gives each pool its workers.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::hardware::Hardware;
use super::inventory::{self, Entry};
use super::model::PoolModel;
use super::observed::ObservedFleet;
use super::timings::Timings;
use super::workload::Arrival;
use crate::config::Config;
use crate::control::PublicModel;
use crate::error::{excerpt, suggestion};
use crate::request::mix;

/// A pool and its traffic. No request moves between pools, so each is simulated alone.
pub struct Scenario {
    pub pool: PoolModel,
    pub arrivals: Vec<Arrival>,
}

/// The user's own fleet.
pub struct Deployment<'a> {
    pub config: &'a Config,
    pub observed: &'a ObservedFleet,
    pub hardware: Hardware,
    /// The one pool to simulate, which also takes the requests that name no model.
    pub only: Option<&'a str>,
}

impl<'a> Deployment<'a> {
    /// One for each pool that gets traffic. `notes` gets a sentence for whatever is left out. With no arrivals, as for a
    /// file of sessions, it is the pool for requests that name no model.
    pub fn scenarios(&self, arrivals: &[Arrival], notes: &mut Vec<String>) -> Result<Vec<Scenario>> {
        let pools = &self.config.pools;
        if let Some(name) = self.only.filter(|name| !pools.contains_key(*name)) {
            bail!("there is no pool `{name}`{}", suggestion(name, pools.keys().map(String::as_str)));
        }
        let timings = Timings::of(arrivals);
        let entries = pools
            .iter()
            .map(|(name, stated)| (name.as_str(), inventory::list(stated, self.observed.pool(name), &timings)));
        let entries = BTreeMap::from_iter(entries);

        let mut scenarios = Vec::new();
        for (name, arrivals) in self.divide(arrivals, &entries, notes)? {
            let stated = &pools[name];
            if self.config.may_be_hosted(name) {
                notes.push(format!("Pool `{name}` is a hosted API, so its {} requests are left out.", arrivals.len()));
                continue;
            }
            ensure!(
                !entries[name].is_empty(),
                "pool `{name}` has no workers to simulate; if it discovers them, pass --admin or --status"
            );
            let unlisted = inventory::unlisted(stated, self.observed.pool(name)).count();
            match self.observed.pool(name) {
                None if inventory::discovers(stated) => notes.push(format!("Pool `{name}` lacks the workers that it discovers. Pass --admin or --status for those.")),
                Some(_) if unlisted > 0 && !inventory::discovers(stated) => notes.push(format!("The config does not list {unlisted} of the gateway's workers in pool `{name}`, so they are left out.")),
                _ => {}
            }
            let workers = inventory::model(&entries[name], stated, &self.hardware);
            let pool = PoolModel { name: name.into(), stated: stated.clone(), workers, hardware: self.hardware };
            scenarios.push(Scenario { pool, arrivals });
        }
        for (name, _) in self.config.models.iter().filter(|(_, model)| model.spill_after.is_some()) {
            notes.push(format!("Requests for `{name}` stay in their route's queue: `spill_after` is not simulated."));
        }
        ensure!(
            !scenarios.is_empty(),
            "no request of the trace goes to a pool that is simulated\n{}",
            notes.join("\n")
        );
        Ok(scenarios)
    }

    fn divide(
        &self,
        arrivals: &[Arrival],
        entries: &BTreeMap<&str, Vec<Entry>>,
        notes: &mut Vec<String>,
    ) -> Result<BTreeMap<&'a str, Vec<Arrival>>> {
        let names = self.config.models.iter().map(|(name, stated)| (name.as_str(), PublicModel::new(name, stated)));
        let names = BTreeMap::from_iter(names);
        let mut divided = BTreeMap::<_, Vec<_>>::new();
        let mut unknown = BTreeMap::<_, usize>::new();
        for (index, arrival) in (0..).zip(arrivals) {
            let place = match arrival.model.as_deref().and_then(|name| names.get(name)) {
                Some(public) => {
                    let conversation = arrival.line.as_ref().and_then(|line| line.conversation).or(arrival.session);
                    let conversation = conversation.unwrap_or(mix(index));
                    let can_serve = |pool: &str| !entries[pool].is_empty();
                    let place = public.order(conversation).find(|place| can_serve(&place.pool));
                    let place = place.unwrap_or(public.route(conversation));
                    self.named(&place.pool).map(|pool| (pool, Some(place.model.clone())))
                }
                None => self.place(arrival),
            };
            match (place, &arrival.model) {
                (Some((pool, model)), _) => divided.entry(pool).or_default().push(Arrival { model, ..arrival.clone() }),
                (None, Some(model)) => *unknown.entry(model.clone()).or_default() += 1,
                (None, None) => _ = self.default_pool()?,
            }
        }
        if arrivals.is_empty() {
            divided.insert(self.default_pool()?, Vec::new());
        }
        for (model, count) in unknown {
            notes.push(format!("No pool has the model `{}`, so its {count} requests are left out.", excerpt(&model)));
        }
        divided.retain(|name, _| self.only.is_none_or(|only| only == *name));
        Ok(divided)
    }

    /// The pool and the workers' name for a request that is not for one of the config's public names.
    fn place(&self, arrival: &Arrival) -> Option<(&'a str, Option<Arc<str>>)> {
        let pools = &self.config.pools;
        let served = arrival.line.as_ref().and_then(|line| line.served.as_ref());
        // The name may have been a public one when the trace was recorded.
        let model = served.and_then(|served| served.model.as_deref()).map(Arc::from).or(arrival.model.clone());
        let lists = |models: &[String]| models.iter().any(|listed| Some(listed.as_str()) == model.as_deref());
        let stating = pools.iter().find(|(_, pool)| lists(&pool.models)).map(|(name, _)| name.as_str());
        let reporting = || pools.keys().find(|name| self.observed.pool(name).is_some_and(|pool| lists(&pool.models)));
        let pool = stating
            .or_else(|| self.named(&served?.pool))
            .or_else(|| reporting().map(String::as_str))
            .or_else(|| self.default_pool().ok().filter(|_| model.is_none() || pools.len() == 1))?;
        Some((pool, model))
    }

    fn named(&self, name: &str) -> Option<&'a str> {
        self.config.pools.get_key_value(name).map(|(name, _)| name.as_str())
    }

    fn default_pool(&self) -> Result<&'a str> {
        let pools = &self.config.pools;
        let default = pools.iter().find(|(_, pool)| pool.default || pools.len() == 1).map(|(name, _)| name.as_str());
        let Some(name) = self.only.or(default) else {
            bail!("the trace has requests that name no model, and no pool is the default; choose one with --pool");
        };
        Ok(name)
    }
}
