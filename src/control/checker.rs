//! One check of one worker: which probes it takes, and what they add to the worker's report.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::failures::Evidence;
use super::own_address::is_own;
use super::prober::Prober;
use super::self_test::SelfTest;
use super::snapshot::Snapshot;
use crate::clock::{self, Seconds};
use crate::config::{self, CacheEvents, Connector, Engine, Role};
use crate::engine::openai::models::ModelList;
use crate::engine::pages::{HealthRoute, ProbeError};
use crate::engine::shortfalls::shortfalls;
use crate::engine::{probe, vllm};
use crate::fleet::{Description, Fleet, ModelCard, Report, Status, Target, Worker};
use crate::upstream::Endpoint;

/// Workers can be resized and can load adapters while running.
const DESCRIBE_EVERY: Seconds = 10.0;
/// A check that has been kept waiting for this long also tests whether the worker's host is there at all.
const TEST_CONNECTION_AFTER: Duration = Duration::from_millis(1500);
/// A hosted API counts our checks against its limits, and has no load to read.
const HOSTED_INTERVAL: Duration = Duration::from_secs(10);

/// What one check needs of the snapshot. Holding more would let each slow worker keep a whole version of its pool.
pub struct Check {
    pub prober: Prober,
    /// How long each probe is waited for.
    pub timeout: Duration,
    pub rules: config::Health,
    pub cache_events: Option<CacheEvents>,
    /// What the worker's release cannot do of what its pool would ask.
    pub shortfalls: Vec<String>,
    pub fleet: Arc<Fleet>,
    pub targets: Vec<Target>,
    stated: Option<Engine>,
    is_hosted: bool,
    states_interval: bool,
    connector: Connector,
    listen: SocketAddr,
    started: Seconds,
    began_with_work: bool,
}

impl Check {
    pub fn new(
        snapshot: &Snapshot,
        pool: &str,
        endpoint: &Arc<Endpoint>,
        timeout: Duration,
        listen: SocketAddr,
    ) -> Option<Self> {
        let served = snapshot.pool(pool)?;
        let config = &snapshot.settings.config;
        let fleet = served.pool.state.fleet.clone();
        let targets = served.pool.targets_of(endpoint.url.as_str());
        Some(Self {
            prober: Prober::new(endpoint, served, timeout),
            timeout,
            rules: served.rules.health.clone(),
            cache_events: config.pools[pool].cache_events.clone(),
            shortfalls: targets
                .first()
                .map(|first| shortfalls(&first.worker, &config.pools[pool], config))
                .unwrap_or_default(),
            listen,
            stated: config.pools[pool].stated_engine(),
            is_hosted: served.is_hosted,
            states_interval: config.pools[pool].health.interval.is_some(),
            connector: config.pools[pool].connector.unwrap_or_default(),
            started: clock::now(),
            began_with_work: has_work(&fleet, targets),
            targets: targets.into(),
            fleet,
        })
    }

    /// The time until the next check of a worker that has last shown itself to be this `engine`.
    pub fn interval(&self, engine: Option<Engine>) -> Duration {
        let is_spared = self.is_hosted && engine == Some(Engine::Openai) && !self.states_interval;
        if is_spared { self.rules.interval.0.max(HOSTED_INTERVAL) } else { self.rules.interval.0 }
    }

    pub fn evidence(&self) -> Evidence {
        let had_work = self.began_with_work && has_work(&self.fleet, &self.targets);
        Evidence { started: self.started, now: clock::now(), last_answer: self.last_answer(), had_work }
    }

    fn last_answer(&self) -> Option<Seconds> {
        self.targets.iter().filter_map(|target| self.fleet.last_answer(target)).reduce(f64::max)
    }

    /// Tests the connection. A host that ignores it but has been heard since `since` only has a full backlog.
    async fn test_connection(&self, since: Seconds) -> Result<(), ProbeError> {
        let outcome = self.prober.test_connection().await;
        let was_heard = self.last_answer() > Some(since) || self.prober.answers().latest > Some(since);
        if was_heard && matches!(outcome, Err(ProbeError::Unreachable(_))) { Ok(()) } else { outcome }
    }

    /// Ends once the worker is out of reach. A host that drops off the network resets no connection, so a probe on a
    /// kept one would wait out its whole timeout.
    async fn out_of_reach(&self) -> ProbeError {
        loop {
            tokio::time::sleep(TEST_CONNECTION_AFTER).await;
            if let Err(error) = self.test_connection(clock::now()).await {
                return error;
            }
        }
    }
}

fn has_work(fleet: &Fleet, targets: &[Target]) -> bool {
    targets.iter().any(|target| fleet.load(target, clock::now()).own > 0)
}

/// What is remembered of a worker from one check to the next.
#[derive(Default)]
pub struct Checker {
    /// When the worker was last described, and as which stated engine.
    described: Option<(Seconds, Option<Engine>)>,
    health_route: Option<HealthRoute>,
    /// The latest start time that the worker has reported.
    started: Option<f64>,
    consecutive_429s: u32,
    /// Whether a server at this address has ever listed models.
    has_listed: bool,
    is_suspect: bool,
    /// The engine as last identified, which is known even while it is not ready to be described.
    engine: Engine,
    self_test: SelfTest,
}

impl Checker {
    /// Has the next check ask for the worker's models, which shows new adapters and a change of server.
    pub fn suspect(&mut self) {
        self.is_suspect = true;
    }

    /// Forgets a worker that is down. Its return voids its cache, which a new start time must not do once more.
    pub fn forget(&mut self) {
        self.described = None;
        self.started = None;
    }

    /// Probes the worker, and updates everything in `report` but its status.
    pub async fn run(&mut self, check: &Check, report: &mut Report) -> Result<(), ProbeError> {
        let mut outcome = tokio::select! {
            outcome = self.probe(check, report) => outcome,
            error = check.out_of_reach() => Err(error),
        };
        if let Err(ProbeError::Connect(_)) = outcome {
            outcome = check.test_connection(check.started).await.and(outcome);
        }
        if let Err(ProbeError::NotReady(_)) = outcome {
            self.self_test.start(self.engine, &check.prober);
        }
        let is_limited = outcome == Err(ProbeError::RateLimited);
        self.consecutive_429s = if is_limited { self.consecutive_429s.saturating_add(1) } else { 0 };
        outcome
    }

    async fn probe(&mut self, check: &Check, report: &mut Report) -> Result<(), ProbeError> {
        self.described.take_if(|(_, stated)| *stated != check.stated);
        if std::mem::take(&mut self.is_suspect) && self.described.is_some() {
            self.renew_models(check, report).await?;
        }
        if let (Some(_), Some(route)) = (self.described, self.health_route) {
            if route.is_unchanged(&check.prober).await? {
                self.read_load(check, report).await?;
            } else {
                self.described = None;
            }
        }
        if self.described.is_none_or(|(at, _)| clock::now() - at > DESCRIBE_EVERY) {
            match self.describe(check, report).await {
                Ok(()) => {}
                Err(error @ (ProbeError::WrongServer(_) | ProbeError::KeyRefused)) => return Err(error),
                // A busy engine may be slow to describe itself, or decline to. Its health route decides.
                Err(_) if self.described.is_some() => {}
                Err(ProbeError::RateLimited) if report.status == Status::Up => {}
                Err(error) => return Err(error),
            }
            self.described = Some((clock::now(), check.stated));
        }
        // A restart between two checks changes these ids, so they are asked for each time.
        if let (Some(description), [first, ..]) = (&mut report.description, &check.targets[..])
            && needs_engine_ids(check.connector, &first.worker)
        {
            description.engine_ids =
                vllm::probe::engine_ids(&check.prober.at_port(first.worker.bootstrap_port)).await?;
        }
        Ok(())
    }

    /// Takes the worker's present models, or has it described anew if it seems to be another server.
    async fn renew_models(&mut self, check: &Check, report: &mut Report) -> Result<(), ProbeError> {
        let list = match ModelList::fetch(&check.prober).await {
            Ok(list) => list,
            Err(ProbeError::RateLimited | ProbeError::NotReady(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        let Some(description) = &mut report.description else { return Ok(()) };
        let base_model = |models: &[ModelCard]| models.first().map(|model| model.id.clone());
        if probe::identify(&list, check.stated) == description.engine
            && base_model(list.cards()) == base_model(&description.models)
        {
            description.models = with_former_stamps(list.cards().to_vec(), &description.models);
        } else {
            self.described = None;
        }
        Ok(())
    }

    async fn describe(&mut self, check: &Check, report: &mut Report) -> Result<(), ProbeError> {
        // A worker that keeps limiting our questions serves with what it does tell.
        let prober = check.prober.lenient(self.consecutive_429s >= check.rules.down_after.get());
        let list = prober.find_models().await?;
        // The gateway lists models like any engine, so only its address gives it away.
        if self.described.is_none() && check.prober.addresses().await.iter().any(|it| is_own(*it, check.listen)) {
            return Err(ProbeError::WrongServer("it is this gateway itself".into()));
        }
        let engine = probe::identify(&list, check.stated);
        self.engine = engine;
        let (mut description, route) = match engine {
            Engine::Openai if check.is_hosted => probe::describe_hosted(&list),
            _ => probe::describe(&prober, &list, engine, self.has_listed).await?,
        };
        self.has_listed |= !description.models.is_empty();
        self.health_route = Some(route);
        if let Some(former) = report.description.take() {
            // Another kind of server has none of the former one's cache.
            report.epoch += u32::from(report.status == Status::Up && former.engine != engine);
            let models = with_former_stamps(description.models, &former.models);
            description = Description { models, engine_ids: former.engine_ids, ..description };
        }
        report.description = Some(description);
        Ok(())
    }

    /// Reconciles the engine's figures with ours. With no figures, outside load lapses.
    async fn read_load(&mut self, check: &Check, report: &mut Report) -> Result<(), ProbeError> {
        let Some(description) = &report.description else { return Ok(()) };
        let Check { prober, fleet, targets, .. } = check;
        let marks: Vec<_> = targets.iter().map(|target| fleet.mark(target)).collect();
        let readings = probe::read_load(prober, description).await?;
        let by_local_rank = readings.by_local_rank(targets.len());
        let now = clock::now();
        for ((target, mark), reading) in targets.iter().zip(marks).zip(&by_local_rank) {
            fleet.reconcile(target, mark, *reading, now);
        }
        let progress = by_local_rank.iter().map(|reading| reading.as_ref()?.progress).collect();
        let stalled_since = self.self_test.stalled_since(progress, check.began_with_work, now);
        if now - check.last_answer().unwrap_or(0.0).max(stalled_since) > check.rules.timeout.as_seconds() {
            self.self_test.start(self.engine, prober);
        }
        // Only a later start is a restart, since several processes may answer on one port.
        if readings.started > self.started {
            if self.started.is_some() {
                report.epoch += 1;
                self.described = None;
            }
            self.started = readings.started;
        }
        Ok(())
    }
}

pub fn needs_engine_ids(connector: Connector, worker: &Worker) -> bool {
    connector == Connector::Mooncake && worker.role == Role::Prefill
}

/// Engines stamp their model cards anew for each answer, which must not count as a change.
fn with_former_stamps(mut models: Vec<ModelCard>, former: &[ModelCard]) -> Vec<ModelCard> {
    for (model, former) in models.iter_mut().zip(former).filter(|(model, former)| model.id == former.id) {
        for key in ["created", "permission"] {
            if let (Some(stamp), Some(kept)) = (model.card.get_mut(key), former.card.get(key)) {
                stamp.clone_from(kept);
            }
        }
    }
    models
}
