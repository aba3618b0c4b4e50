//! What the listeners share with the tasks behind them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::lookup::ModelLookup;
use super::registry::Registry;
use super::snapshot::Snapshot;
use super::tenants::{Tenant, TenantStatus};
use crate::error::Diagnostic;
use crate::observe::{PoolMetrics, Telemetry};
use crate::quota::Quota;
use crate::replicas::{Members, Replicas};

/// How long readiness waits for workers that neither answer nor refuse.
const FIRST_PROBES: Duration = Duration::from_secs(10);
/// How long a request waits for the workers to list its model.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(750);

pub struct Gateway {
    pub snapshot: ArcSwap<Snapshot>,
    pub reloads: Mutex<Reloads>,
    /// For requests that reach no pool.
    pub unrouted: Arc<PoolMetrics>,
    pub telemetry: Telemetry,
    /// Set once the process has been told to stop.
    pub stopping: AtomicBool,
    pub replicas: Replicas,
    pub registry: Registry,
    /// Where clients connect.
    pub(super) listen: SocketAddr,
    /// Signalled after each new snapshot.
    pub(super) published: Notify,
    pub(super) lookup: ModelLookup,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    /// Why the files on disk are not the ones in force.
    pub error: Option<Diagnostic>,
}

impl Gateway {
    pub(super) fn new(snapshot: Snapshot, registry: Registry, listen: SocketAddr) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            reloads: Mutex::default(),
            unrouted: PoolMetrics::new("").into(),
            telemetry: Telemetry::start(),
            stopping: AtomicBool::new(false),
            replicas: Replicas::default(),
            registry,
            listen,
            published: Notify::new(),
            lookup: ModelLookup::default(),
        }
    }

    /// Asks the workers again for a model that none is known to serve, at a bounded rate. It returns once the snapshot
    /// has the model, the workers have answered without it, or a short time has passed.
    pub async fn look_for_model(&self, model: &str) {
        // A lone pool takes any name, so its clients may always send one that no worker lists.
        if self.snapshot.load().pools.len() == 1 && !self.lookup.is_worth_asking_for(model) {
            return;
        }
        let has_model = |snapshot: &Snapshot| {
            let mut workers = snapshot.pools.iter().flat_map(|served| &served.pool.workers);
            workers.any(|worker| worker.models.iter().any(|card| card.id == model))
        };
        let search = async {
            if self.lookup.is_listed(model, self.snapshot.load_full()).await {
                self.wait_until(has_model).await;
            }
        };
        _ = tokio::time::timeout(LOOKUP_TIMEOUT, search).await;
        if has_model(&self.snapshot.load()) {
            self.lookup.record_found(model);
        } else {
            self.lookup.record_unlisted(model);
        }
    }

    /// Waits until every worker has been found up or down.
    pub async fn probed(&self) {
        let all_known = self.wait_until(|snapshot| !snapshot.pools.iter().any(|served| served.is_starting()));
        _ = tokio::time::timeout(FIRST_PROBES, all_known).await;
    }

    pub async fn wait_until(&self, holds: impl Fn(&Snapshot) -> bool) {
        loop {
            let published = self.published.notified();
            if holds(&self.snapshot.load()) {
                return;
            }
            published.await;
        }
    }

    /// Runs `task` on one part of the snapshot, and starts it anew whenever that part changes.
    pub async fn follow<T: Clone + PartialEq, F: Future>(
        &self,
        part: fn(&Snapshot) -> T,
        task: impl Fn(T) -> F,
    ) -> Infallible {
        loop {
            let current = part(&self.snapshot.load());
            let run = async {
                task(current.clone()).await;
                std::future::pending().await
            };
            tokio::select! {
                () = self.wait_until(|snapshot| part(snapshot) != current) => {}
                () = run => {}
            }
        }
    }

    /// Each tenant's limits, use and open requests, in the order of their names.
    pub fn tenants(&self) -> Vec<TenantStatus> {
        self.tenants_by_name().values().map(|tenant| tenant.status()).collect()
    }

    pub fn tenants_by_name(&self) -> BTreeMap<Arc<str>, Arc<Tenant>> {
        self.snapshot.load().settings.tenants.values().map(|tenant| (tenant.name.clone(), tenant.clone())).collect()
    }

    /// The counts of the tenants that have limits, in the order of their names.
    pub fn limited_quotas(&self) -> Vec<Arc<Quota>> {
        let snapshot = self.snapshot.load();
        let limited = snapshot.settings.tenants.values().filter(|tenant| tenant.allowance.is_limited());
        BTreeMap::from_iter(limited.map(|tenant| (&tenant.name, &tenant.quota))).into_values().cloned().collect()
    }
}

impl Members for Gateway {
    fn quotas(&self) -> Vec<Arc<Quota>> {
        self.limited_quotas()
    }

    fn peers(&self) -> Option<u64> {
        self.replicas.peers()
    }
}
