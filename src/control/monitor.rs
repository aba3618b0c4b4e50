//! One task for each worker, which keeps its report and its load up to date.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::probe::{Probe, ProbeError};
use super::{Gateway, Snapshot};
use crate::clock::{self, Seconds};
use crate::config::{Connector, Engine, Health, PoolConfig, Role, WorkerConfig, WorkerUrl};
use crate::events::Subscription;
use crate::fleet::{Description, Fleet, Report, Status, Target, Worker};
use crate::upstream::{self, Endpoint};

/// Workers can be resized and can load adapters while running.
const DESCRIBE_EVERY: Seconds = 10.0;
/// The least time between checks that failed requests set off.
const MIN_PAUSE: Duration = Duration::from_millis(50);

pub struct Monitor {
    endpoint: Arc<Endpoint>,
    report: Arc<Mutex<Report>>,
    task: Option<AbortOnDropHandle<Option<()>>>,
}

impl Monitor {
    pub fn new(url: &WorkerUrl) -> Self {
        Self { endpoint: Endpoint::new(url.clone()), report: Arc::default(), task: None }
    }

    /// The worker as its pool states it, completed by what it has reported.
    pub fn worker(&self, config: WorkerConfig, pool: &PoolConfig) -> Worker {
        let mut worker = Worker::new(self.endpoint.clone(), config, pool.engine, self.report.lock().clone());
        // A change of connector or role has come since its last check.
        if worker.status == Status::Up
            && needs_engine_ids(pool.connector.unwrap_or_default(), &worker)
            && worker.engine_ids.is_empty()
        {
            worker.status = Status::Probing;
            self.endpoint.suspect.notify_one();
        }
        worker
    }

    pub fn is_down(&self) -> bool {
        matches!(self.report.lock().status, Status::Down(_))
    }

    /// To be called once the worker is in the snapshot, which is where the task reads its settings.
    pub fn ensure_started(&mut self, gateway: &Arc<Gateway>, pool: &str, changed: &Arc<Notify>) {
        self.task.get_or_insert_with(|| {
            let (endpoint, report, changed) = (self.endpoint.clone(), self.report.clone(), changed.clone());
            let checker = Checker {
                pool: pool.into(),
                endpoint,
                report,
                changed,
                described: None,
                route: "",
                started: None,
                misses: 0,
                consecutive_429s: 0,
            };
            AbortOnDropHandle::new(tokio::spawn(checker.run(gateway.clone())))
        });
    }
}

/// What one check needs of the snapshot. Holding more would let each slow worker keep a whole version of its pool.
struct Round {
    probe: Probe,
    rules: Health,
    stated: Option<Engine>,
    connector: Connector,
    has_events: bool,
    fleet: Arc<Fleet>,
    targets: Vec<Target>,
}

impl Round {
    fn of(snapshot: &Snapshot, pool: &str, endpoint: &Arc<Endpoint>) -> Option<Self> {
        let (served, config) = (snapshot.pool(pool)?, &snapshot.settings.config);
        let (dialer, key) = (served.dialer.clone(), served.key.clone());
        Some(Self {
            probe: Probe {
                endpoint: endpoint.clone(),
                dialer,
                key,
                timeout: config.health.timeout.0,
                is_lenient: false,
            },
            rules: config.health.clone(),
            stated: config.pools[pool].engine,
            connector: served.pool.connector,
            has_events: config.pools[pool].cache_events.is_some(),
            fleet: served.pool.state.fleet.clone(),
            targets: served.pool.targets_of(endpoint.url.as_str()).into(),
        })
    }
}

struct Checker {
    pool: String,
    endpoint: Arc<Endpoint>,
    report: Arc<Mutex<Report>>,
    changed: Arc<Notify>,
    /// When, and as which stated engine.
    described: Option<(Seconds, Option<Engine>)>,
    /// The health route that was found then.
    route: &'static str,
    /// The latest start time that it has reported.
    started: Option<f64>,
    misses: u32,
    /// Checks in a row that a 429 has ended.
    consecutive_429s: u32,
}

impl Checker {
    async fn run(mut self, gateway: Arc<Gateway>) -> Option<()> {
        let mut events = Subscription::default();
        loop {
            let round = Round::of(&gateway.snapshot.load(), &self.pool, &self.endpoint)?;
            let mut report = self.report.lock().clone();
            let outcome = self.check(&round, &mut report).await;
            self.judge(outcome, &round.rules, &mut report);
            let is_up = report.status == Status::Up;
            self.publish(report);
            let followed = if round.has_events && is_up { &round.targets[..] } else { &[] };
            events.renew(&self.pool, &round.fleet, followed, |path| round.probe.json(path)).await;
            self.endpoint.close_stale().await;

            // Jitter keeps a large fleet's checks from coming in one burst.
            let pause = round.rules.interval.0.mul_f64(0.9 + 0.2 * fastrand::f64());
            tokio::time::sleep(pause.min(MIN_PAUSE)).await;
            tokio::select! {
                () = tokio::time::sleep(pause.saturating_sub(MIN_PAUSE)) => {}
                () = self.endpoint.suspect.notified(), if is_up => {}
            }
        }
    }

    async fn check(&mut self, round: &Round, report: &mut Report) -> Result<()> {
        let (probe, stated) = (&round.probe, round.stated);
        let known = self.described.filter(|(_, engine)| *engine == stated);
        if known.is_none_or(|(at, _)| clock::now() - at > DESCRIBE_EVERY) {
            // A worker that keeps limiting our questions serves with what it does tell.
            let probe = Probe { is_lenient: self.consecutive_429s >= round.rules.down_after.get(), ..probe.clone() };
            match probe.describe(stated).await {
                Ok((mut description, route)) => {
                    report.description.iter().for_each(|former| carry_over(former, &mut description));
                    (report.description, self.route) = (Some(description), route);
                }
                // A busy engine may be slow to describe itself, or decline to. Its health route decides.
                Err(error) if known.is_some() || (report.status == Status::Up && is_busy(&error)) => {}
                Err(error) => return Err(error),
            }
            self.described = Some((clock::now(), stated));
        }
        let (Some(description), [first, ..]) = (&mut report.description, &round.targets[..]) else { return Ok(()) };
        // A restart between two checks changes these ids, so they are asked for each time.
        if needs_engine_ids(round.connector, &first.worker) {
            description.engine_ids = probe.engine_ids(first.worker.bootstrap_port).await?;
        }
        if known.is_some() {
            probe.is_open(self.route).await?;
            let started = read_load(round, description.engine).await;
            // Only a later start is a restart, since several processes may answer on one port.
            if started > self.started && std::mem::replace(&mut self.started, started).is_some() {
                (report.epoch, self.described) = (report.epoch + 1, None);
            }
        }
        Ok(())
    }

    fn judge(&mut self, outcome: Result<()>, rules: &Health, report: &mut Report) {
        self.consecutive_429s =
            if outcome.as_ref().is_err_and(is_busy) { self.consecutive_429s.saturating_add(1) } else { 0 };
        let Err(error) = outcome else {
            report.epoch += u32::from(report.status != Status::Up);
            (report.status, self.misses) = (Status::Up, 0);
            return;
        };
        self.misses = self.misses.saturating_add(1);
        if report.status != Status::Up || is_definite(&error) || self.misses >= rules.down_after.get() {
            // Its return voids its cache, which a new start time must not do once more.
            (report.status, self.described, self.started) = (Status::Down(format!("{error:#}")), None, None);
        }
    }

    fn publish(&self, report: Report) {
        let former = std::mem::replace(&mut *self.report.lock(), report.clone());
        match &report.status {
            status if *status == former.status => {}
            Status::Down(cause) => log::warn!("pool {}: {} is down: {cause}", self.pool, self.endpoint.url),
            _ => log::info!("pool {}: {} is up", self.pool, self.endpoint.url),
        }
        if former != report {
            self.changed.notify_one();
        }
    }
}

fn needs_engine_ids(connector: Connector, worker: &Worker) -> bool {
    connector == Connector::Mooncake && worker.role == Role::Prefill
}

/// Engines stamp their model cards anew for each answer, which must not count as a change.
fn carry_over(former: &Description, description: &mut Description) {
    description.engine_ids.clone_from(&former.engine_ids);
    for (model, former) in description.models.iter_mut().zip(&former.models) {
        for key in ["created", "permission"] {
            if let Some((stamp, kept)) =
                model.card.get_mut(key).zip(former.card.get(key).filter(|_| model.id == former.id))
            {
                stamp.clone_from(kept);
            }
        }
    }
}

/// Reconciles the engine's figures with ours, and gives its start time. With no figures, outside load lapses.
async fn read_load(Round { probe, fleet, targets, .. }: &Round, engine: Engine) -> Option<f64> {
    let marks: Vec<_> = targets.iter().map(|target| fleet.mark(target)).collect();
    let readings = probe.readings(engine).await.unwrap_or_default();
    let by_local: Vec<_> = readings.by_rank.values().copied().collect();
    for (target, mark) in targets.iter().zip(marks) {
        let reading = by_local.get(usize::from(target.local)).filter(|_| by_local.len() >= targets.len());
        fleet.reconcile(target, mark, reading.copied(), clock::now());
    }
    readings.started
}

fn is_busy(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ProbeError::Busy))
}

/// Whether the worker is surely down, rather than slow or unlucky.
fn is_definite(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ProbeError::Unwell(_)))
        || matches!(error.downcast_ref(), Some(upstream::Error::Connect(upstream::REFUSED)))
}
