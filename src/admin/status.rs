//! The body of `/status`, from which the metrics of targets are made too.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use crate::clock::{self, Seconds};
use crate::control::{Gateway, Reloads, ServedPool, Snapshot};
use crate::error::Diagnostic;
use crate::fleet::{self, Loads, Standing, Target, Totals};
use crate::proxy;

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
}

#[derive(Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub ready: bool,
    pub models: Vec<String>,
    pub policy: String,
    pub script_errors: u64,
    pub last_script_error: Option<Diagnostic>,
    pub queued: usize,
    pub prefix_blocks: usize,
    /// With `[replicas]`, the gateways that share it, this one included. 0 while the store is out of reach.
    pub gateways: Option<usize>,
    /// Targets whose cache events are coming in.
    pub cache_event_ranks: usize,
    pub discovery_errors: Vec<String>,
    pub targets: Vec<TargetStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub url: String,
    pub rank: i64,
    pub role: String,
    pub engine: String,
    pub labels: BTreeMap<String, String>,
    pub state: State,
    /// Why it is down.
    pub cause: Option<String>,
    /// Requests from this gateway.
    pub inflight: u32,
    /// Requests from elsewhere, replicas included.
    pub outside: f64,
    pub queued_tokens: f64,
    pub kv_usage: f64,
    pub prefill_rate: f64,
    pub totals: Totals,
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

impl Status {
    pub fn of(gateway: &Gateway, snapshot: &Snapshot) -> Self {
        let now = clock::now();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: now,
            stopping: gateway.stopping.load(Ordering::Relaxed),
            open_requests: proxy::open_requests(),
            buffered_bytes: proxy::buffered_bytes(),
            reloads: gateway.reloads.lock().clone(),
            needs_restart: snapshot.settings.needs_restart,
            pools: snapshot.pools.iter().map(|served| PoolStatus::of(gateway, served, now)).collect(),
        }
    }
}

impl PoolStatus {
    fn of(gateway: &Gateway, ServedPool { pool, models, discovery_errors, .. }: &ServedPool, now: Seconds) -> Self {
        let (fleet, errors) = (&pool.state.fleet, &pool.state.script_errors);
        let (prefix_blocks, last_script_error) = (fleet.index.lock().entries(), errors.last.lock().clone());
        Self {
            name: pool.name.to_string(),
            ready: pool.can_serve(),
            models: models.keys().cloned().collect(),
            policy: pool.policy.name.clone(),
            script_errors: errors.count.load(Ordering::Relaxed),
            last_script_error,
            queued: pool.state.waiting(),
            prefix_blocks,
            cache_event_ranks: fleet.live_feeds.load(Ordering::Relaxed),
            gateways: gateway.replicas.gateways(&pool.name),
            discovery_errors: discovery_errors.clone(),
            targets: pool.targets.iter().map(|target| TargetStatus::of(target, &fleet.loads.lock(), now)).collect(),
        }
    }
}

impl TargetStatus {
    fn of(target: &Target, loads: &Loads, now: Seconds) -> Self {
        let (worker, load) = (&target.worker, &loads.slots[target.slot]);
        // What an engine last reported says nothing once it is down.
        let outside = if worker.status == fleet::Status::Up { load.outside.requests } else { 0.0 };
        let state = match worker.status {
            _ if worker.config.drain && load.inflight == 0 && outside == 0.0 => State::Drained,
            _ if worker.config.drain => State::Draining,
            fleet::Status::Probing => State::Probing,
            fleet::Status::Down(_) => State::Down,
            fleet::Status::Up if load.standing(now) == Standing::Ejected => State::Ejected,
            fleet::Status::Up => State::Up,
        };
        Self {
            url: worker.url().into(),
            rank: target.rank(),
            role: worker.role.name().into(),
            engine: worker.engine.name().into(),
            labels: worker.config.labels.clone(),
            state,
            cause: if let fleet::Status::Down(cause) = &worker.status { Some(cause.clone()) } else { None },
            inflight: load.inflight - load.mirrored,
            outside: outside + f64::from(load.mirrored),
            queued_tokens: loads.queued_tokens(load, now).round(),
            kv_usage: load.reading.kv_usage,
            prefill_rate: loads.rate(load).round(),
            totals: load.totals,
        }
    }
}
