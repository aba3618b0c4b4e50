//! The body of `/status`, from which the metrics of targets are made too.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::reading::Outcomes;
use crate::clock::{self, Seconds};
use crate::config::Config;
use crate::control::{Destination, Gateway, Offers, Reloads, ServedPool, Snapshot, TenantStatus};
use crate::engine::probe::{keeps_prefilled_cache, reports_load};
use crate::engine::shortfalls::shortfalls;
use crate::error::Diagnostic;
use crate::fleet::{self, Fleet, OutlierState, Target, Totals};
use crate::pipeline;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: Seconds,
    pub stopping: bool,
    pub open_requests: usize,
    pub buffered_bytes: usize,
    pub reloads: Reloads,
    /// The file's `[server]` differs from the one in force.
    pub needs_restart: bool,
    pub pools: Vec<PoolStatus>,
    /// The public names.
    #[serde(default)]
    pub models: Vec<ModelStatus>,
    #[serde(default)]
    pub tenants: Vec<TenantStatus>,
    /// A sentence for each name that the config lists and no worker serves.
    #[serde(default)]
    pub unserved: Vec<String>,
    /// What has become of the requests that reached no pool, such as those over a tenant's limit.
    #[serde(default)]
    pub unrouted_last_minute: Outcomes,
}

#[derive(Serialize, Deserialize)]
pub struct ModelStatus {
    pub name: String,
    pub routes: Vec<DestinationStatus>,
    pub fallbacks: Vec<DestinationStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct DestinationStatus {
    pub pool: String,
    pub model: String,
    /// The part of the conversations that it gets first.
    pub share: f64,
    /// Whether it has a worker up.
    pub ready: bool,
}

#[derive(Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub ready: bool,
    /// Whether it has `wait_for_worker`, so that it may be meant to have none for now.
    #[serde(default)]
    pub waits_for_worker: bool,
    pub models: Vec<String>,
    pub policy: String,
    pub script_errors: u64,
    /// The last since the scripts were loaded.
    pub last_script_error: Option<Diagnostic>,
    pub queued: usize,
    /// Those of the queued for whose sessions no cache has room.
    #[serde(default)]
    pub waiting_for_room: usize,
    pub prefix_blocks: usize,
    /// With `[replicas]`, the gateways that share it, this one included. 0 while the store is out of reach.
    pub gateways: Option<usize>,
    /// Targets whose cache events are coming in.
    pub cache_event_ranks: usize,
    pub discovery_errors: Vec<String>,
    #[serde(default)]
    pub last_minute: Outcomes,
    pub targets: Vec<TargetStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub url: String,
    pub rank: i64,
    pub role: String,
    pub engine: String,
    /// The release of its engine, if it says.
    pub version: Option<String>,
    /// What that release cannot do of what its pool would ask.
    #[serde(default)]
    pub shortfalls: Vec<String>,
    /// The most tokens that a prompt and its answer may have together, if the worker says.
    pub context_tokens: Option<u32>,
    pub labels: BTreeMap<String, String>,
    pub state: State,
    /// Whether its state would be `up` if it were not set to drain.
    #[serde(skip)]
    pub is_up: bool,
    /// Why it is down or ejected.
    pub cause: Option<String>,
    /// Requests from this gateway.
    pub inflight: u32,
    /// Requests from elsewhere, replicas included.
    pub outside: f64,
    /// Requests that it has prefilled, and whose decode worker may still fetch the cache.
    #[serde(default)]
    pub unfetched: u32,
    pub queued_tokens: f64,
    pub kv_usage: f64,
    /// The part of its cache that live sessions take, whether they are running or between turns.
    #[serde(default)]
    pub live_share: f64,
    pub prefill_rate: f64,
    pub totals: Totals,
    /// For `replay` and `size`.
    #[serde(default)]
    pub measured: fleet::Measured,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Probing,
    Up,
    Down,
    Ejected,
    Draining,
    /// Set to drain, and with no request left, whether ours or one that its engine reports.
    Drained,
}

impl State {
    pub fn drains(self) -> bool {
        matches!(self, Self::Draining | Self::Drained)
    }
}

pub fn has_limits(tenant: &TenantStatus) -> bool {
    tenant.max_concurrent.is_some() || !tenant.limits.is_empty()
}

impl Status {
    /// The figures of the last minute are left empty, for `History` to fill.
    pub fn of(gateway: &Gateway, snapshot: &Snapshot) -> Self {
        let now = clock::now();
        let config = &snapshot.settings.config;
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: now,
            stopping: gateway.stopping.load(Ordering::Relaxed),
            open_requests: pipeline::open_requests(),
            buffered_bytes: pipeline::buffered_bytes(),
            reloads: gateway.reloads.lock().clone(),
            needs_restart: snapshot.settings.needs_restart,
            pools: snapshot.pools.iter().map(|served| PoolStatus::of(gateway, served, config, now)).collect(),
            models: config.models.keys().filter_map(|name| ModelStatus::of(name, snapshot)).collect(),
            tenants: gateway.tenants(),
            unserved: Offers::of(snapshot).unserved(config),
            unrouted_last_minute: Outcomes::default(),
        }
    }

    /// Whether the replicas' store is out of reach.
    pub fn is_cut_off(&self) -> bool {
        self.pools.iter().any(|pool| pool.gateways == Some(0))
    }

    /// How many of a tenant's requests got 429 in the last minute.
    pub fn limited_last_minute(&self, tenant: &str) -> u64 {
        let outcomes = self.pools.iter().map(|pool| &pool.last_minute).chain([&self.unrouted_last_minute]);
        outcomes.filter_map(|outcomes| outcomes.limited_tenants.get(tenant)).sum()
    }
}

impl ModelStatus {
    fn of(name: &str, snapshot: &Snapshot) -> Option<Self> {
        let public = snapshot.public(name)?;
        let status = |place: &Destination| DestinationStatus {
            pool: place.pool.to_string(),
            model: place.model.to_string(),
            share: public.share(place),
            ready: snapshot.pool(&place.pool).is_some_and(|it| it.pool.can_serve() && it.is_healthy_for(&place.model)),
        };
        Some(Self {
            name: name.into(),
            routes: public.routes().map(status).collect(),
            fallbacks: public.fallbacks.iter().map(status).collect(),
        })
    }
}

impl PoolStatus {
    fn of(
        gateway: &Gateway,
        ServedPool { pool, models, discovery_errors, .. }: &ServedPool,
        config: &Config,
        now: Seconds,
    ) -> Self {
        let fleet = &pool.state.fleet;
        let errors = &pool.state.script_errors;
        let last_script_error = errors.last.lock().clone();
        let gateways = gateway.replicas.gateways(&pool.name);
        Self {
            name: pool.name.to_string(),
            ready: pool.can_serve(),
            waits_for_worker: config.pools[&*pool.name].wait_for_worker.is_some(),
            models: models.keys().cloned().collect(),
            policy: pool.policy.name.clone(),
            script_errors: errors.count.load(Ordering::Relaxed),
            last_script_error,
            queued: pool.state.waiting(),
            waiting_for_room: pool.state.waiting_for_room(),
            prefix_blocks: fleet.prefix_blocks(),
            cache_event_ranks: fleet.live_feeds.load(Ordering::Relaxed),
            gateways,
            discovery_errors: discovery_errors.clone(),
            last_minute: Outcomes::default(),
            targets: pool
                .targets
                .iter()
                .map(|target| {
                    let shortfalls = shortfalls(&target.worker, &config.pools[&*pool.name], config);
                    TargetStatus::of(target, fleet, shortfalls, gateways == Some(0), now)
                })
                .collect(),
        }
    }
}

impl TargetStatus {
    fn of(target: &Target, fleet: &Fleet, shortfalls: Vec<String>, is_cut_off: bool, now: Seconds) -> Self {
        let worker = &target.worker;
        let cause = if let fleet::Status::Down(cause) = &worker.status { Some(cause.clone()) } else { None };

        let load = fleet.load(target, now);
        // What an engine last reported says nothing once it is down.
        let outside = if worker.status == fleet::Status::Up { load.outside.unwrap_or(0.0) } else { 0.0 };
        let unfetched = if keeps_prefilled_cache(worker.engine) { load.unfetched } else { 0 };
        // Until its load is first read, it may be serving anyone, such as the process that this one took over from.
        let is_counted = cause.is_some() || load.outside.is_some();
        // Where the engine gives no figures, only the store tells of the replicas' requests.
        let is_blind = is_cut_off && (cause.is_some() || !reports_load(worker.engine));
        let is_idle = is_counted && !is_blind && load.own + load.mirrored + unfetched == 0 && outside == 0.0;
        let is_up = worker.status == fleet::Status::Up && load.outlier_state != OutlierState::Ejected;
        let state = match worker.status {
            _ if worker.config.drain && is_idle => State::Drained,
            _ if worker.config.drain => State::Draining,
            fleet::Status::Probing => State::Probing,
            fleet::Status::Down(_) => State::Down,
            fleet::Status::Up if is_up => State::Up,
            fleet::Status::Up => State::Ejected,
        };
        Self {
            url: worker.url().into(),
            rank: target.rank(),
            role: worker.role.name().into(),
            engine: worker.engine.name().into(),
            version: worker.version.clone(),
            shortfalls,
            context_tokens: worker.context_tokens,
            labels: worker.config.labels.clone(),
            state,
            is_up,
            cause: cause.or(load.ejection.map(|ejection| ejection.to_string())),
            inflight: load.own,
            outside: outside + f64::from(load.mirrored),
            unfetched,
            queued_tokens: load.queued_tokens.round(),
            kv_usage: load.kv_usage,
            live_share: load.live_share,
            prefill_rate: load.prefill_rate.round(),
            totals: load.totals,
            measured: fleet.measured(target),
        }
    }
}
