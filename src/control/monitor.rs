//! One task for each worker, which checks it at intervals and publishes what it finds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::checker::{Check, Checker, needs_engine_ids};
use super::failures::{Failures, HealthVerdict, next_timeout};
use super::gateway::Gateway;
use super::rate_limit::RateLimit;
use crate::clock::{self, Seconds};
use crate::config::{PoolConfig, WorkerConfig, WorkerUrl};
use crate::engine::pages::ProbeError;
use crate::events::Subscription;
use crate::fleet::{Report, Status, Worker};
use crate::supervise::supervise;
use crate::throttle::throttled;
use crate::upstream::Endpoint;

/// The time between the extra checks that failing requests set off, once a first few have run.
const EXTRA_CHECK_PERIOD: Seconds = 0.5;

pub struct Monitor {
    endpoint: Arc<Endpoint>,
    record: Arc<Mutex<WorkerRecord>>,
    task: Option<AbortOnDropHandle<()>>,
}

/// What the task leaves for the publisher.
#[derive(Default)]
struct WorkerRecord {
    report: Report,
    /// When the server at this address was last found gone or replaced.
    lost_at: Option<Seconds>,
}

impl Monitor {
    pub fn new(url: &WorkerUrl) -> Self {
        Self { endpoint: Endpoint::new(url.clone()), record: Arc::default(), task: None }
    }

    /// The worker as its pool states it, completed by what it has reported.
    pub fn worker(&self, config: WorkerConfig, pool: &PoolConfig) -> Worker {
        let report = self.record.lock().report.clone();
        let mut worker = Worker::new(self.endpoint.clone(), config, pool.stated_engine(), report);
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

    /// Whether the worker is down, or its address may have passed to another server at or after `since`.
    pub fn is_in_doubt(&self, since: Seconds) -> bool {
        let record = self.record.lock();
        matches!(record.report.status, Status::Down(_)) || record.lost_at >= Some(since)
    }

    /// Starts the task. The worker must be in the snapshot, which is where the task reads its settings.
    pub fn ensure_started(&mut self, gateway: &Arc<Gateway>, pool: &str, changed: &Arc<Notify>) {
        if self.task.is_none() {
            let task = MonitorTask {
                gateway: gateway.clone(),
                pool: pool.into(),
                endpoint: self.endpoint.clone(),
                record: self.record.clone(),
                changed: changed.clone(),
            };
            self.task = Some(supervise(format!("pool {pool}: checking {}", self.endpoint.url), task, MonitorTask::run));
        }
    }
}

#[derive(Clone)]
struct MonitorTask {
    gateway: Arc<Gateway>,
    pool: String,
    endpoint: Arc<Endpoint>,
    record: Arc<Mutex<WorkerRecord>>,
    changed: Arc<Notify>,
}

impl MonitorTask {
    async fn run(self) {
        let mut checker = Checker::default();
        let mut failures = Failures::default();
        let mut events = Subscription::default();
        let mut logged_shortfalls = HashSet::new();
        let mut extra_checks = RateLimit::one_every(EXTRA_CHECK_PERIOD);
        let mut slowest = None;
        loop {
            let Some(check) = self.next_check(slowest) else { return };
            let mut report = self.record.lock().report.clone();
            let former_epoch = report.epoch;
            let outcome = checker.run(&check, &mut report).await;
            let has_timed_out = outcome == Err(ProbeError::Timeout);
            slowest = Some(if has_timed_out { check.timeout } else { check.prober.answers().slowest });
            let is_gone =
                matches!(outcome, Err(ProbeError::Refused | ProbeError::Unreachable(_) | ProbeError::WrongServer(_)));
            if is_gone || report.epoch != former_epoch {
                self.record.lock().lost_at = Some(clock::now());
            }
            match outcome {
                Ok(()) => {
                    failures = Failures::default();
                    report.epoch += u32::from(report.status != Status::Up);
                    report.status = Status::Up;
                }
                Err(error) => self.record_failure(&error, &check, &mut failures, &mut report),
            }
            let is_up = report.status == Status::Up;
            if !is_up {
                checker.forget();
            }
            let engine = report.description.as_ref().map(|description| description.engine);
            self.publish(report);
            match check.cache_events.as_ref().filter(|_| is_up) {
                Some(stated) => events.renew(&self.pool, &check.fleet, &check.targets, stated, &check.prober).await,
                None => events = Subscription::default(),
            }
            for shortfall in &check.shortfalls {
                if logged_shortfalls.insert(shortfall.clone()) {
                    log::warn!("pool {}: {}: {shortfall}", self.pool, self.endpoint.url);
                }
            }
            self.endpoint.close_stale().await;

            // Jitter keeps a large fleet's checks from coming in one burst.
            let pause = check.interval(engine).mul_f64(0.9 + 0.2 * fastrand::f64());
            drop(check);
            if self.wait(pause, is_up, &mut extra_checks).await == Wake::Suspected {
                checker.suspect();
            }
        }
    }

    /// The next check, or `None` if the pool is gone.
    fn next_check(&self, slowest: Option<Duration>) -> Option<Check> {
        let snapshot = self.gateway.snapshot.load();
        let rules = &snapshot.pool(&self.pool)?.rules.health;
        // A worker that is slow from the start must be able to pass its first check.
        let timeout = next_timeout(slowest.unwrap_or(rules.timeout.0), rules);
        Check::new(&snapshot, &self.pool, &self.endpoint, timeout, self.gateway.listen)
    }

    fn record_failure(&self, error: &ProbeError, check: &Check, failures: &mut Failures, report: &mut Report) {
        if let ProbeError::Local(cause) = error {
            return throttled!(warn, "pool {}: {} cannot be checked: {cause}", self.pool, self.endpoint.url);
        }
        let evidence = check.evidence();
        let verdict = failures.judge(error, evidence, &check.rules);
        match verdict {
            HealthVerdict::Serving => report.status = Status::Up,
            HealthVerdict::Undecided if report.status == Status::Up => {}
            _ => report.status = Status::Down(error.to_string()),
        }
        for target in &check.targets {
            if verdict == HealthVerdict::Dead {
                check.fleet.declare_dead(target, evidence.now);
            } else if report.status == Status::Up {
                // The engine's last figures grow stale while it is not heard.
                check.fleet.reconcile(target, check.fleet.mark(target), None, evidence.now);
            }
        }
    }

    /// Waits for the next regular check, or for an extra one that the request path asks for.
    async fn wait(&self, pause: Duration, is_up: bool, extra_checks: &mut RateLimit) -> Wake {
        let regular = tokio::time::Instant::now() + pause;
        tokio::select! {
            biased;
            () = self.endpoint.suspect.notified(), if is_up => {}
            () = sleep(pause) => return Wake::Regular,
        }
        self.gateway.lookup.forget_unlisted();
        let delay = Duration::from_secs_f64(extra_checks.delay(clock::now()));
        if tokio::time::timeout_at(regular, sleep(delay)).await.is_err() {
            // The doubt is kept for a later check, since the regular ones must not carry it past the limit.
            self.endpoint.suspect.notify_one();
            return Wake::Regular;
        }
        extra_checks.take(clock::now());
        Wake::Suspected
    }

    fn publish(&self, report: Report) {
        let former = std::mem::replace(&mut self.record.lock().report, report.clone());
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

#[derive(PartialEq)]
enum Wake {
    Regular,
    Suspected,
}
