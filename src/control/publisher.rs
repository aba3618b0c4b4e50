//! The one writer of snapshots, which joins the settings with the workers that are found and what they report.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc};

use super::discovery::Discovery;
use super::gateway::Gateway;
use super::monitor::Monitor;
use super::settings::Settings;
use super::snapshot::{self, Metering, ServedPool, Snapshot};
use super::watch::{Loaded, Look};
use super::{listeners, queue};
use crate::config::{Engine, WorkerConfig, WorkerUrl};
use crate::observe::PoolMetrics;
use crate::scheduler::Pool;
use crate::supervise::supervise;
use crate::upstream::Dialer;

/// A hosted API's cache is not ours to protect, so it is taken to have room for any number of sessions.
const HOSTED_KV_TOKENS: u64 = 1 << 32;

pub struct Publisher {
    gateway: Arc<Gateway>,
    settings: Arc<Settings>,
    /// Signalled when a worker comes, goes or reports a change.
    changed: Arc<Notify>,
    /// By pool.
    tasks: BTreeMap<String, Tasks>,
}

/// What finds and checks one pool's workers. Dropping it stops them.
#[derive(Default)]
struct Tasks {
    discovery: Discovery,
    monitors: HashMap<WorkerUrl, Monitor>,
}

impl Publisher {
    /// Publishes the first snapshot.
    pub fn new(gateway: Arc<Gateway>, settings: Arc<Settings>, changed: Arc<Notify>) -> Self {
        let mut publisher = Self { gateway, settings, changed, tasks: BTreeMap::new() };
        publisher.publish();
        publisher
    }

    /// Ends if the watcher does.
    pub async fn run(mut self, mut looks: mpsc::UnboundedReceiver<Look>) {
        loop {
            let mut look = tokio::select! {
                look = looks.recv() => if look.is_some() { look } else { return },
                () = self.changed.notified() => None,
            };
            let started = Instant::now();
            let receipts = self.gateway.registry.take_receipts();
            match look.as_mut().and_then(|look| look.loaded.take()) {
                Some(loaded) => self.reload(loaded),
                None => self.publish(),
            }
            for receipt in receipts {
                _ = receipt.send(Ok(()));
            }
            drop(look);
            // Reports that come in a burst, as at start-up, share a snapshot, and take at most a quarter of a core.
            tokio::time::sleep(Duration::from_millis(5).max(3 * started.elapsed())).await;
        }
    }

    fn reload(&mut self, loaded: Loaded) {
        let outcome = loaded.map(|settings| self.settings = settings);
        self.publish();
        let reloads = &mut *self.gateway.reloads.lock();
        reloads.error = outcome.err();
        if let Some(error) = &reloads.error {
            reloads.failed += 1;
            return log::error!("reload refused; the last good version stays in force: {error}");
        }
        // An error of the former scripts says nothing about these.
        for served in &self.gateway.snapshot.load().pools {
            served.pool.state.script_errors.last.lock().take();
        }
        reloads.succeeded += 1;
        log::info!("reloaded");
        if self.settings.needs_restart {
            log::warn!("[server] has changed, which takes a restart; the rest is in force");
        }
    }

    fn publish(&mut self) {
        let former = self.gateway.snapshot.load_full();
        let settings = self.settings.clone();
        self.gateway.registry.forget_closed(&settings.config);
        self.tasks.retain(|name, _| settings.config.pools.contains_key(name));
        let pools = settings.config.pools.keys().map(|name| self.renew_pool(name, former.pool(name).map(Arc::as_ref)));
        let snapshot = Arc::new(Snapshot::new(settings.clone(), pools.collect()));
        self.gateway.replicas.follow(settings.store.as_ref(), snapshot.pools.iter().map(|served| &served.pool));
        self.gateway.snapshot.store(snapshot.clone());
        self.gateway.published.notify_waiters();

        for gone in former.pools.iter().filter(|old| snapshot.pool(&old.pool.name).is_none()) {
            gone.pool.state.close();
        }
        for (served, (name, tasks)) in snapshot.pools.iter().zip(&mut self.tasks) {
            for monitor in tasks.monitors.values_mut() {
                monitor.ensure_started(&self.gateway, name, &self.changed);
            }
            served.pool.state.wake();
            if former.pool(name).is_none() {
                let inputs = (self.gateway.clone(), name.clone(), served.pool.state.clone());
                let run = |(gateway, name, state)| queue::run(gateway, name, state);
                supervise(format!("pool {name}: its queue"), inputs, run).detach();
            }
        }
    }

    fn renew_pool(&mut self, name: &str, former: Option<&ServedPool>) -> Arc<ServedPool> {
        let config = &self.settings.config;
        let stated = &config.pools[name];
        let Tasks { discovery, monitors } = self.tasks.entry(name.into()).or_default();
        let mut known = std::mem::take(monitors);
        discovery.follow(
            &self.settings,
            name,
            former.map_or(&[], |former| &former.pool.workers),
            self.gateway.listen,
            &self.changed,
        );
        let listed = stated.workers.iter().cloned().chain(self.gateway.registry.workers(name));
        let is_discovering = discovery.is_waiting();
        let configs =
            discovery.workers(listed, |url, since| known.get(url).is_some_and(|monitor| monitor.is_in_doubt(since)));
        let may_be_hosted = config.may_be_hosted(name);
        let mut worker = |worker: WorkerConfig| {
            let monitor = known.remove(&worker.url).unwrap_or_else(|| Monitor::new(&worker.url));
            let mut renewed = monitor.worker(worker, stated);
            if may_be_hosted && renewed.engine == Engine::Openai {
                renewed.kv_tokens = HOSTED_KV_TOKENS;
            }
            monitors.insert(renewed.config.url.clone(), monitor);
            Arc::new(renewed)
        };
        let mut workers: Vec<_> = configs.into_iter().map(&mut worker).collect();
        workers.extend(listeners::siblings(&workers).into_iter().map(worker));
        let state = former.map(|former| former.pool.state.clone()).unwrap_or_default();
        let pool = Pool::new(name, (config, stated), self.settings.policies[name].clone(), workers, state);
        let is_hosted = may_be_hosted && pool.workers.iter().all(|worker| worker.engine == Engine::Openai);
        let rules = config.rules(stated);
        let models = if is_hosted {
            snapshot::hosted_models(&stated.models)
        } else {
            snapshot::models(&pool, &stated.models, former)
        };
        let metrics = former.map_or_else(|| PoolMetrics::new(name).into(), |former| former.metrics.clone());
        metrics.follow(name, &pool.policy);
        Arc::new(ServedPool {
            models,
            key: self.settings.worker_keys.get(name).cloned(),
            dialer: Dialer { authorities: self.settings.worker_ca.clone(), timeout: rules.timeouts.connect.0 },
            rules: rules.into(),
            is_hosted,
            metering: Metering::of(config, stated),
            metrics,
            retries: former.map(|former| former.retries.clone()).unwrap_or_default(),
            discovery_errors: discovery.problems(),
            is_discovering,
            pool,
        })
    }
}
