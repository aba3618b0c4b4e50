//! A pool as the scheduler sees it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::queue::Queue;
use super::roster::Roster;
use crate::clock::Seconds;
use crate::config::{Config, Connector, Engine, Limits, OnError, PoolConfig, Role};
use crate::error::Diagnostic;
use crate::fleet::{Fleet, Status, Target, Worker};
use crate::policy::{Policy, RoutingRequest};
use crate::request::Request;

/// One version of a pool. A reload or a change in a worker's health makes a new one around the same state.
#[derive(Clone)]
pub struct Pool {
    pub name: Arc<str>,
    pub policy: Arc<Policy>,
    pub workers: Vec<Arc<Worker>>,
    /// Every rank of every worker, in the file's order.
    pub targets: Arc<[Target]>,
    pub connector: Connector,
    /// The engine, if prefill and decode are apart.
    pub disaggregated: Option<Engine>,
    /// Whether a stream whose worker dies goes on at another.
    pub resumes: bool,
    pub state: PoolState,
    pub(super) on_error: OnError,
    pub(super) limits: Limits,
    pub(super) max_wait: Seconds,
    pub(super) wait_for_worker: Option<Seconds>,
    /// The tenants' shares, where they are stated.
    pub(super) shares: HashMap<String, f64>,
    /// The routes for which some prefill or decode worker is of too old a release.
    pub(super) unsplit_routes: Vec<&'static str>,
    pub(super) has_replicas: bool,
    /// Whether some workers take longer prompts than others.
    pub(super) contexts_differ: bool,
    /// Where each worker's ranks start among the targets, by URL.
    first_targets: HashMap<String, usize>,
    /// For each model that some worker reports, the positions of those workers' targets.
    pub(super) serving: HashMap<String, Vec<usize>, foldhash::fast::RandomState>,
}

/// What outlives a reload.
#[derive(Clone, Default)]
pub struct PoolState {
    pub fleet: Arc<Fleet>,
    pub script_errors: Arc<ScriptErrors>,
    pub(super) queue: Arc<Queue>,
    pub(super) roster: Arc<Mutex<Roster>>,
}

impl PoolState {
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// Those of them for whose sessions no cache has room.
    pub fn waiting_for_room(&self) -> usize {
        self.queue.waiting_for_room()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.fleet, &other.fleet)
    }
}

#[derive(Default)]
pub struct ScriptErrors {
    pub count: AtomicU64,
    pub last: Mutex<Option<Diagnostic>>,
}

impl ScriptErrors {
    pub fn record(&self, error: &Diagnostic) {
        self.count.fetch_add(1, Ordering::Relaxed);
        *self.last.lock() = Some(error.clone());
    }
}

impl Pool {
    pub fn new(
        name: &str,
        (config, stated): (&Config, &PoolConfig),
        policy: Arc<Policy>,
        workers: Vec<Arc<Worker>>,
        state: PoolState,
    ) -> Arc<Self> {
        let targets = state.fleet.enrol(&workers, &config.limits, config.rules(stated).health);
        let mut serving: HashMap<_, Vec<_>, _> = HashMap::default();
        let mut first_targets = HashMap::new();
        for (position, target) in targets.iter().enumerate() {
            if target.local == 0 {
                first_targets.insert(target.worker.url().to_owned(), position);
            }
            for model in &target.worker.models {
                let positions = serving.entry(model.id.clone()).or_default();
                positions.extend((positions.last() != Some(&position)).then_some(position));
            }
        }
        let has_rules = policy.may_forbid()
            || !config.tenants.is_empty()
            || workers.iter().any(|worker| !worker.config.labels.is_empty());
        let halves = workers.iter().filter(|worker| worker.role != Role::Regular);
        let routes = halves.clone().flat_map(|worker| worker.capabilities.routes());
        let unsplit_routes = BTreeSet::from_iter(routes.filter(|(_, route)| !route.splits).map(|(path, _)| path));
        // A worker that has not answered yet passes for `openai`.
        let engines = halves.map(|worker| worker.engine);
        let disaggregated = engines.clone().find(|engine| *engine != Engine::Openai).or(engines.clone().next());
        let shares = config.tenants.iter().filter_map(|(name, tenant)| Some((name.clone(), tenant.share?)));
        let wait_for_worker = stated.wait_for_worker.map(|wait| wait.as_seconds());
        let pool = Arc::new(Self {
            name: name.into(),
            connector: stated.connector.unwrap_or_default(),
            disaggregated,
            resumes: stated.resume,
            on_error: stated.on_error.unwrap_or(if has_rules { OnError::Reject } else { OnError::LeastLoaded }),
            limits: config.limits.clone(),
            max_wait: config.rules(stated).timeouts.queue.as_seconds().max(wait_for_worker.unwrap_or(0.0)),
            wait_for_worker,
            shares: shares.collect(),
            unsplit_routes: unsplit_routes.into_iter().collect(),
            has_replicas: config.replicas.is_some(),
            contexts_differ: workers.iter().any(|worker| worker.context_tokens != workers[0].context_tokens),
            policy,
            workers,
            targets,
            state,
            first_targets,
            serving,
        });
        pool.state.fleet.tenants(|tenants| tenants.set_shares(&pool.shares));
        pool.state.roster.lock().renew(&pool.workers, pool.wait_for_worker);
        pool
    }

    pub fn routing(&self, request: Arc<Request>, now: Seconds) -> RoutingRequest {
        let (arrival_tokens, last_arrival) = self.state.fleet.work_clock_and_last_arrival(now);
        let gap_tokens = last_arrival.map_or(f64::INFINITY, |last| arrival_tokens - last);
        RoutingRequest {
            side: self.policy.side_of(&request),
            request,
            arrived: now,
            arrival_tokens,
            gap_tokens,
            draw: fastrand::u64(..),
            attempt: 1,
            tried: Vec::new(),
            worker: None,
            too_long_for: None,
        }
    }

    /// The same pool and state under another policy, to explain what that would do.
    pub fn under(&self, policy: Policy) -> Self {
        Self { policy: policy.into(), ..self.clone() }
    }

    /// The ranks of one worker, or none if it is not in the pool.
    pub fn targets_of(&self, url: &str) -> &[Target] {
        let ranks = |first: &usize| &self.targets[*first..][..self.targets[*first].worker.dp_size.into()];
        self.first_targets.get(url).map_or(&[], ranks)
    }

    /// Whether it has a worker up, or a whole pair.
    pub fn can_serve(&self) -> bool {
        let has = |role| self.workers.iter().any(|worker| worker.role == role && worker.takes_work());
        has(Role::Regular) || (has(Role::Prefill) && has(Role::Decode))
    }

    pub fn is_probing(&self) -> bool {
        self.workers.iter().any(|worker| worker.status == Status::Probing)
    }
}

/// Looks a model up by its name, or as SGLang's `base:adapter` by its base.
pub fn by_model<'a, T, S: std::hash::BuildHasher>(table: &'a HashMap<String, T, S>, model: &str) -> Option<&'a T> {
    table.get(model).or_else(|| table.get(model.rsplit_once(':')?.0))
}
