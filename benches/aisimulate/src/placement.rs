//! shunter's scheduler as the simulator's `PlacementPolicy`. It learns only what a gateway would: each prompt, its
//! first token and its end, and the engines' load at each health check. It gets no cache events.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use aisimulate_core::replay::loadgen::ReplayRequestPayload;
use aisimulate_core::replay::{
    NoEngineEvents, NoReplayMetadata, Placement, PlacementDecision, PlacementEffects, PlacementPolicy,
    ReplayComposition, ReplayTelemetryObserver, ReplayTelemetrySnapshot, WorkerTopology,
};
use anyhow::{Context, Result, anyhow, bail};
use futures::FutureExt;
use serde_json::json;
use shunter::clock::Seconds;
use shunter::config::{Config, Engine, Files, PoolConfig, WorkerConfig};
use shunter::fleet::{Lease, Reading, Worker};
use shunter::policy::Policy;
use shunter::request::{PromptHasher, Request, route};
use shunter::scheduler::{Driver, Outcome, Pause, Pool, PoolState, Ticket, Wake};
use uuid::Uuid;

/// What a decision is taken to cost, which sets how long the queue's driver rests.
const PER_DECISION: Seconds = 5e-6;

/// A pool of vLLM workers with one rank each, under the default config.
#[derive(Clone)]
pub struct Shunter(Arc<Pool>);

impl Shunter {
    pub fn new(policy: &str, workers: usize, kv_tokens: u64) -> Result<Self> {
        fastrand::seed(0);
        let policy = Arc::new(Policy::load(policy, &Default::default(), &mut Files::default())?);
        let worker = |index| {
            let config = WorkerConfig::new(format!("http://worker-{index}").parse().expect("a URL"), None);
            Arc::new(Worker::assumed(WorkerConfig { kv_tokens: Some(kv_tokens), ..config }, Engine::Vllm))
        };
        let workers = (0..workers).map(worker).collect();
        Ok(Self(Pool::new("main", (&Config::default(), &PoolConfig::default()), policy, workers, PoolState::default())))
    }

    /// The milliseconds between two health checks, and what takes their readings.
    pub fn health_check(&self) -> (f64, Box<dyn ReplayTelemetryObserver>) {
        (1e3 * Config::default().health.interval.as_seconds(), Box::new(self.clone()))
    }
}

impl ReplayTelemetryObserver for Shunter {
    fn on_sample(&mut self, sample: ReplayTelemetrySnapshot) -> Result<()> {
        let fleet = &self.0.state.fleet;
        for rank in &sample.decode_scheduler_metrics {
            let target = &self.0.targets[rank.worker_id];
            let reading = Reading {
                running: rank.running_requests as f64,
                waiting: rank.waiting_requests as f64,
                waiting_tokens: None,
                kv_usage: rank.active_cache_usage,
                progress: Some(rank.active_blocks as f64),
            };
            fleet.reconcile(target, fleet.mark(target), Some(reading), sample.sampled_at_ms / 1e3);
        }
        Ok(())
    }
}

impl ReplayComposition for Shunter {
    type Metadata = NoReplayMetadata;
    type Observation = NoEngineEvents;
    type AggregatedPlacement = Gateway;
    type DisaggregatedPlacement = Gateway;

    fn create_aggregated_placement(&mut self, _: u32, topology: Vec<WorkerTopology>) -> Result<Gateway> {
        Ok(Gateway {
            pool: self.0.clone(),
            topology,
            exchanges: HashMap::new(),
            outcomes: mpsc::channel(),
            driver: Driver::new(Seconds::INFINITY),
            rests_until: 0.0,
            next_pass: None,
        })
    }

    fn create_disaggregated_placements(
        &mut self,
        _: u32,
        _: Vec<WorkerTopology>,
        _: u32,
        _: Vec<WorkerTopology>,
    ) -> Result<(Gateway, Gateway)> {
        bail!("this bench does not put prefill and decode apart")
    }
}

struct Exchange {
    output_tokens: u64,
    ticket: Option<Ticket>,
    lease: Option<Lease>,
}

type Delivery = (Uuid, Outcome);

pub struct Gateway {
    pool: Arc<Pool>,
    topology: Vec<WorkerTopology>,
    exchanges: HashMap<Uuid, Exchange>,
    outcomes: (mpsc::Sender<Delivery>, mpsc::Receiver<Delivery>),
    driver: Driver,
    rests_until: Seconds,
    next_pass: Option<Seconds>,
}

impl Gateway {
    /// The simulator has no timers for a policy, so a pass that is due runs at its next call. It calls at each step of
    /// each engine.
    fn release(&mut self, now: Seconds) -> Result<Vec<Placement>> {
        let state = &self.pool.state;
        if state.waiting() == 0 || now < self.rests_until {
            return Ok(Vec::new());
        }
        if state.fleet.changed().now_or_never().is_some() || self.next_pass.is_some_and(|due| due <= now) {
            let Pause { rest, wake } = self.driver.run(&self.pool, now, || PER_DECISION);
            self.rests_until = now + rest;
            self.next_pass = match wake {
                Wake::AtOnce => Some(self.rests_until),
                Wake::OnChangeOrAfter(tick) => Some(self.rests_until + tick),
                Wake::OnChange => None,
            };
        }
        let delivered = Vec::from_iter(self.outcomes.1.try_iter());
        delivered.into_iter().map(|(id, outcome)| self.dispatch(id, outcome)).collect()
    }

    /// The simulator has no way to refuse a request, so a refusal ends the run.
    fn dispatch(&mut self, id: Uuid, outcome: Outcome) -> Result<Placement> {
        let lease = outcome.map_err(|refusal| anyhow!("shunter refused a request: {}", refusal.message))?.main;
        let scheduler_id = self.topology[lease.target().slot].scheduler_ids[0];
        self.exchange(id)?.lease = Some(lease);
        Ok(Placement {
            request_id: id,
            scheduler_id,
            reported_overlap_tokens: 0,
            cache_sample: None,
            placement_replica_id: None,
        })
    }

    fn exchange(&mut self, id: Uuid) -> Result<&mut Exchange> {
        self.exchanges.get_mut(&id).context("the request is not open")
    }
}

/// A streamed chat, with the simulator's tokens as its text.
fn chat(payload: &ReplayRequestPayload) -> Result<Request> {
    let body = json!({"stream": true}).to_string();
    let request = Request::parse(route::CHAT, Default::default(), body.into(), None);
    let request = request.map_err(|refusal| anyhow!(refusal.message))?;
    let text = Vec::from_iter(payload.prompt_tokens().into_iter().map(u32::to_le_bytes));
    let mut hasher = PromptHasher::new(0);
    hasher.push(text.as_flattened());
    _ = request.prompt.set(hasher.finish());
    Ok(request)
}

impl PlacementPolicy<ReplayRequestPayload> for Gateway {
    type Metadata = NoReplayMetadata;
    type Observation = ();

    fn place(
        &mut self,
        payload: &ReplayRequestPayload,
        _: NoReplayMetadata,
        _session_id: Option<String>,
        now_ms: f64,
    ) -> Result<PlacementEffects> {
        let now = now_ms / 1e3;
        let id = payload.metadata().uuid.context("a request has no id")?;
        let output_tokens = payload.metadata().max_output_tokens as u64;
        self.exchanges.insert(id, Exchange { output_tokens, ticket: None, lease: None });
        let routing = self.pool.routing(chat(payload)?.into(), now);
        if let Some(outcome) = self.pool.submit(&routing, now) {
            let decision = PlacementDecision::Immediate(self.dispatch(id, outcome)?);
            return Ok(PlacementEffects { decision, released: Vec::new() });
        }
        let outcomes = self.outcomes.0.clone();
        let ticket = self.pool.wait(routing, now, Box::new(move |outcome| _ = outcomes.send((id, outcome))));
        self.exchange(id)?.ticket = Some(ticket);
        let mut released = self.release(now)?;
        let decision = match released.iter().position(|placement| placement.request_id == id) {
            Some(position) => PlacementDecision::Immediate(released.remove(position)),
            None => PlacementDecision::Queued,
        };
        Ok(PlacementEffects { decision, released })
    }

    fn observe(&mut self, (): (), now_ms: f64) -> Result<Vec<Placement>> {
        self.release(now_ms / 1e3)
    }

    fn prefill_completed(&mut self, id: Uuid, now_ms: f64) -> Result<Vec<Placement>> {
        self.exchange(id)?.lease.as_mut().context("the request was not sent")?.first_token(now_ms / 1e3);
        self.release(now_ms / 1e3)
    }

    fn request_terminal(&mut self, id: Uuid, now_ms: f64) -> Result<Vec<Placement>> {
        if let Some(Exchange { lease: Some(lease), output_tokens, .. }) = self.exchanges.remove(&id) {
            lease.complete(now_ms / 1e3, output_tokens);
        }
        self.release(now_ms / 1e3)
    }

    fn cancel_pending(&mut self, id: Uuid) -> bool {
        self.exchanges.remove(&id).is_some()
    }

    fn pending_count(&self) -> usize {
        self.pool.state.waiting()
    }

    fn worker_ready(&mut self, _: WorkerTopology, _: f64) -> Result<Vec<Placement>> {
        bail!("this bench has a fixed fleet")
    }

    fn worker_draining(&mut self, _: WorkerTopology, _: f64) -> Result<Vec<Placement>> {
        bail!("this bench has a fixed fleet")
    }

    fn worker_removed(&mut self, _: WorkerTopology, _: f64) -> Result<Vec<Placement>> {
        bail!("this bench has a fixed fleet")
    }

    fn topology_settled(&mut self, now_ms: f64) -> Result<Vec<Placement>> {
        self.release(now_ms / 1e3)
    }
}
