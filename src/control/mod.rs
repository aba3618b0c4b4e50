//! Keeps the snapshot current: watches files, finds and probes workers, and runs each pool's queue.

mod discovery;
mod monitor;
mod probe;
pub mod readings;
mod registry;
mod settings;
mod snapshot;
mod tls;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use pingora::connectors::TransportConnector;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc};

pub use settings::{ADMIN_TOKEN_VARIABLE, Origin, Settings, Tenant};
pub use snapshot::{ServedPool, Snapshot};

use self::discovery::Discovery;
use self::monitor::Monitor;
use self::registry::Registry;
use crate::clock;
use crate::config::{Files, WorkerConfig, WorkerUrl};
use crate::error::Diagnostic;
use crate::metrics::PoolMetrics;
use crate::replicas::Replicas;
use crate::scheduler::{Pool, PoolState};
use crate::telemetry::Telemetry;
use crate::upstream::Dialer;

/// What the listeners share with the tasks behind them.
pub struct Gateway {
    pub snapshot: ArcSwap<Snapshot>,
    pub reloads: Mutex<Reloads>,
    /// For requests that reach no pool.
    pub unrouted: Arc<PoolMetrics>,
    pub telemetry: Telemetry,
    /// Set once the process has been told to stop.
    pub stopping: AtomicBool,
    pub replicas: Replicas,
    registry: Registry,
    topology_changed: Notify,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    /// Why the files on disk are not the ones in force.
    pub error: Option<Diagnostic>,
}

impl Reloads {
    fn failed(&mut self, error: Diagnostic) {
        log::error!("reload refused; the last good version stays in force: {error}");
        (self.failed, self.error) = (self.failed + 1, Some(error));
    }
}

/// Publishes the first snapshot and starts the tasks that renew it. A message to the sender has the files read again.
pub fn start(origin: Origin, files: Files, settings: Settings) -> std::io::Result<(Arc<Gateway>, SyncSender<()>)> {
    let settings = Arc::new(settings);
    let gateway = Arc::new(Gateway {
        snapshot: ArcSwap::from_pointee(Snapshot::new(settings.clone(), Vec::new())),
        reloads: Mutex::default(),
        unrouted: PoolMetrics::new("").into(),
        telemetry: Telemetry::start(),
        stopping: AtomicBool::new(false),
        replicas: Replicas::default(),
        registry: Registry::default(),
        topology_changed: Notify::new(),
    });
    let transport = tls::connector(settings.worker_ca.as_deref());
    let mut publisher = Publisher {
        gateway: gateway.clone(),
        settings,
        transport,
        monitors: BTreeMap::new(),
        discoveries: BTreeMap::new(),
    };
    publisher.publish();

    let (loaded, reloads) = mpsc::unbounded_channel();
    let nudge = watch::spawn(origin, files, publisher.settings.clone(), loaded)?;
    tokio::spawn(publisher.run(reloads));
    Ok((gateway, nudge))
}

/// The one writer of snapshots.
struct Publisher {
    gateway: Arc<Gateway>,
    settings: Arc<Settings>,
    transport: Arc<TransportConnector>,
    /// By pool.
    monitors: BTreeMap<String, HashMap<WorkerUrl, Monitor>>,
    /// By pool.
    discoveries: BTreeMap<String, Discovery>,
}

impl Publisher {
    async fn run(mut self, mut reloads: mpsc::UnboundedReceiver<watch::Loaded>) {
        loop {
            let loaded = tokio::select! {
                Some(loaded) = reloads.recv() => Some(loaded),
                () = self.gateway.topology_changed.notified() => None,
            };
            let started = Instant::now();
            match loaded {
                Some(Ok(settings)) => self.reload(settings),
                Some(Err(error)) => self.gateway.reloads.lock().failed(error),
                None => self.publish(),
            }
            // Reports that come in a burst, as at start-up, share a snapshot, and take at most a quarter of a core.
            tokio::time::sleep(Duration::from_millis(5).max(3 * started.elapsed())).await;
        }
    }

    fn reload(&mut self, settings: Arc<Settings>) {
        self.settings = settings;
        self.publish();
        let reloads = &mut *self.gateway.reloads.lock();
        (reloads.succeeded, reloads.error) = (reloads.succeeded + 1, None);
        log::info!("reloaded");
        if self.settings.needs_restart {
            log::warn!("[server] has changed, which takes a restart; the rest is in force");
        }
    }

    fn publish(&mut self) {
        let (former, settings) = (self.gateway.snapshot.load_full(), self.settings.clone());
        let _receipts = self.gateway.registry.begin_snapshot(&settings.config);
        self.discoveries.retain(|name, _| settings.config.pools.contains_key(name));
        let mut retired = std::mem::take(&mut self.monitors);
        let pools = settings.config.pools.keys().map(|name| {
            self.renew_pool(name, former.pool(name).map(|served| &**served), retired.remove(name).unwrap_or_default())
        });
        let snapshot = Arc::new(Snapshot::new(settings.clone(), pools.collect()));
        self.gateway.replicas.follow(settings.store.as_ref(), snapshot.pools.iter().map(|served| &served.pool));
        self.gateway.snapshot.store(snapshot.clone());

        former
            .pools
            .iter()
            .filter(|old| snapshot.pool(&old.pool.name).is_none())
            .for_each(|old| old.pool.state.close());
        for (served, (name, monitors)) in snapshot.pools.iter().zip(&mut self.monitors) {
            monitors.values_mut().for_each(|monitor| monitor.ensure_started(&self.gateway, name));
            served.pool.state.fleet.signal_change();
            if former.pool(name).is_none() {
                tokio::spawn(run_queue(self.gateway.clone(), name.clone(), served.pool.state.clone()));
            }
        }
    }

    fn renew_pool(
        &mut self,
        name: &str,
        former: Option<&ServedPool>,
        mut known: HashMap<WorkerUrl, Monitor>,
    ) -> Arc<ServedPool> {
        let (config, stated) = (&self.settings.config, &self.settings.config.pools[name]);
        let monitors = self.monitors.entry(name.into()).or_default();
        let discovery = self.discoveries.entry(name.into()).or_default();
        let (configs, is_discovering) =
            discovery.workers(&self.gateway, &self.settings, name, former.map_or(&[], |it| &it.pool.workers));
        let worker = |worker: WorkerConfig| {
            let monitor = known.remove(&worker.url).unwrap_or_else(|| Monitor::new(&worker.url));
            let renewed = monitor.worker(worker, stated);
            monitors.insert(renewed.config.url.clone(), monitor);
            Arc::new(renewed)
        };
        let workers = configs.into_iter().map(worker).collect();
        let state = former.map(|former| former.pool.state.clone()).unwrap_or_default();
        let pool = Pool::new(name, (config, stated), self.settings.policies[name].clone(), workers, state);
        Arc::new(ServedPool {
            models: snapshot::models(&pool, &stated.models, former),
            key: self.settings.worker_keys.get(name).cloned(),
            dialer: Dialer { transport: self.transport.clone(), timeout: config.timeouts.connect.0 },
            metrics: former.map_or_else(|| PoolMetrics::new(name).into(), |former| former.metrics.clone()),
            retries: former.map(|former| former.retries.clone()).unwrap_or_default(),
            discovery_errors: discovery.problems(),
            is_discovering,
            pool,
        })
    }
}

/// Makes a pass over a pool's queue on each change and tick, with the pool as it is then, until the pool is gone.
async fn run_queue(gateway: Arc<Gateway>, name: String, state: PoolState) -> Option<()> {
    loop {
        let pool = gateway.snapshot.load().pool(&name).filter(|served| served.pool.state.is(&state))?.pool.clone();
        let started = clock::now();
        let tick = pool.pass(started);
        drop(pool);
        // However long the queue and slow the script, passes take at most a quarter of a core.
        match Duration::from_secs_f64(3.0 * (clock::now() - started)) {
            rest if rest > Duration::from_micros(500) => tokio::time::sleep(rest).await,
            _ => tokio::task::yield_now().await,
        }
        match tick {
            Some(tick) => _ = tokio::time::timeout(Duration::from_secs_f64(tick), state.fleet.changed.notified()).await,
            None => state.fleet.changed.notified().await,
        }
    }
}
