//! Runs each router before the same workers: the simulator's default model of vLLM.

use std::str::FromStr;

use aisimulate_core::replay::loadgen::WorkloadDriver;
use aisimulate_core::replay::{
    CURRENT_REPLAY_SPEC_VERSION, ReplayEngineConfig, ReplayEngineFactory, ReplayReport, ReplayRuntimeInput, ReplaySpec,
    ReplayTopology, Replayer, WorkerPoolSpec,
};
use anyhow::{Result, bail};
use dynamo_kv_router::config::KvRouterConfig;
use dynamo_mocker::config::MockerConfig;
use dynamo_mocker::replay::{self as dynamo, ReplayRouterMode};

use crate::placement::Shunter;
use crate::workload::Workload;

/// The third has the best of the settings that we tried for Dynamo.
pub const USUAL: [&str; 4] =
    ["round_robin", "dynamo", r#"dynamo:{"prefill_load_scale":16,"overlap_score_credit":4}"#, "shunter"];

#[derive(Clone)]
pub struct Router {
    pub name: String,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    RoundRobin,
    Dynamo(Box<KvRouterConfig>),
    Shunter(String),
}

impl FromStr for Router {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let kind = match name.split_once(':').unwrap_or((name, "")) {
            ("round_robin", "") => Kind::RoundRobin,
            ("dynamo", "") => Kind::Dynamo(Box::default()),
            ("dynamo", settings) => Kind::Dynamo(serde_json::from_str(settings)?),
            ("shunter", "") => Kind::Shunter("cache_aware".into()),
            ("shunter", policy) => Kind::Shunter(policy.into()),
            _ => bail!("there is no such router"),
        };
        Ok(Self { name: name.into(), kind })
    }
}

impl Router {
    pub fn run(&self, workload: &Workload, workers: usize) -> Result<ReplayReport> {
        let engine = MockerConfig::default().normalized()?;
        match &self.kind {
            Kind::RoundRobin => run_dynamo(engine, None, workload, workers),
            Kind::Dynamo(settings) => run_dynamo(engine, Some(*settings.clone()), workload, workers),
            Kind::Shunter(policy) => run_shunter(&engine, policy, workload, workers),
        }
    }
}

/// Dynamo brings its own adapter, which feeds its router the engines' cache events.
fn run_dynamo(
    engine: MockerConfig,
    settings: Option<KvRouterConfig>,
    workload: &Workload,
    workers: usize,
) -> Result<ReplayReport> {
    let mode = if settings.is_some() { ReplayRouterMode::KvRouter } else { ReplayRouterMode::RoundRobin };
    let trace = workload.trace.clone();
    let keeps_records = true;
    match workload.closed_loop {
        Some(closed) => dynamo::simulate_concurrency_workload_with_router_mode_and_options(
            engine,
            settings,
            None,
            trace,
            closed.agents,
            workers,
            mode,
            keeps_records,
            Some(closed.duration_ms),
            Default::default(),
        ),
        None => dynamo::simulate_trace_workload_with_router_mode_and_options_and_runtime_observers(
            engine,
            settings,
            None,
            trace,
            workers,
            mode,
            keeps_records,
            None,
            Default::default(),
            Default::default(),
        ),
    }
}

fn run_shunter(engine: &MockerConfig, policy: &str, workload: &Workload, workers: usize) -> Result<ReplayReport> {
    let rank = engine.engine.engine.clone();
    let shunter = Shunter::new(policy, workers, (rank.num_gpu_blocks * rank.block_size) as u64)?;
    let trace = workload.trace.clone();
    let driver = match workload.closed_loop {
        Some(closed) => {
            WorkloadDriver::new_concurrency_without_replay_hashes(trace, rank.block_size, closed.agents, false)
        }
        None => WorkloadDriver::new_trace_without_replay_hashes(trace, rank.block_size, false),
    };
    let spec = ReplaySpec {
        version: CURRENT_REPLAY_SPEC_VERSION,
        topology: ReplayTopology::Aggregated {
            workers: WorkerPoolSpec { initial_workers: workers, startup_delay_ms: 0.0 },
        },
        engine: serde_json::to_value(ReplayEngineConfig { rank, ..Default::default() })?,
        adapters: Default::default(),
        max_sim_time_ms: workload.closed_loop.map(|closed| closed.duration_ms),
        max_in_flight: workload.closed_loop.map(|closed| closed.agents),
        record_per_request: true,
        sla: Default::default(),
        requests: Vec::new(),
    };
    let (interval_ms, health_check) = shunter.health_check();
    let replayer = Replayer::with_composition(spec, ReplayEngineFactory::new(), shunter)?;
    let replayer = replayer.with_runtime_input(ReplayRuntimeInput::Workload(driver?));
    Ok(replayer.with_telemetry_observer(interval_ms, health_check)?.run()?)
}
