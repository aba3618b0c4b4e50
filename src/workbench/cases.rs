//! A policy's table of cases. Each puts a fleet in a stated condition and asks the real scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderMap, Method};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::clock::Seconds;
use crate::config::{Config, Engine, Files, PoolConfig, Role, WorkerConfig};
use crate::fleet::{Job, Outside, Status, Worker};
use crate::policy::{Policy, RoutingRequest};
use crate::request::{Block, Prompt, Request, Route, route};
use crate::scheduler::{Decision, Pool, PoolState};

/// Late enough for any `waited_ms`.
const NOW: Seconds = 3600.0;
const DRAWS: usize = 4000;
/// Five standard deviations of a share over that many draws.
const TOLERANCE: f64 = 0.04;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// For the cases that list none.
    #[serde(default)]
    targets: Vec<TargetFacts>,
    #[serde(rename = "case")]
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    #[serde(default)]
    params: BTreeMap<String, Value>,
    #[serde(default)]
    request: RequestFacts,
    targets: Option<Vec<TargetFacts>>,
    expect: Expected,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an outcome, a list of them in turn, or a table of their shares")]
enum Expected {
    One(String),
    InTurn(Vec<String>),
    Shares(BTreeMap<String, f64>),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RequestFacts {
    path: Option<String>,
    headers: BTreeMap<String, String>,
    body: Map<String, Value>,
    model: Option<String>,
    rank: Option<i64>,
    session: Option<String>,
    tenant: Option<String>,
    tokens: Option<u32>,
    shared_tokens: u32,
    shared_uses: Option<u16>,
    waited_ms: u32,
    gap_tokens: Option<f64>,
    attempt: Option<u32>,
    queue_length: usize,
    tenant_inflight: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TargetFacts {
    name: String,
    role: Option<Role>,
    engine: Option<Engine>,
    rank: Option<u32>,
    weight: Option<f64>,
    kv_tokens: Option<u64>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    down: bool,
    inflight: Option<f64>,
    waiting: Option<f64>,
    queued_tokens: Option<f64>,
    outside_tokens: Option<f64>,
    held_tokens: Option<f64>,
    active_tokens: Option<f64>,
    cached_tokens: Option<u32>,
    kv_usage: Option<f64>,
    #[serde(default)]
    turn: u32,
}

impl Table {
    /// Fails with what the script at `script` did instead.
    pub fn check(&self, case: &Case, script: &str) -> Result<()> {
        fastrand::seed(0);
        let targets = case.targets.as_ref().unwrap_or(&self.targets);
        ensure!(!targets.is_empty(), "the case has no targets");
        let spellings = |spell: fn(&str) -> String| BTreeSet::from_iter(targets.iter().map(|facts| spell(&facts.name)));
        let names = spellings(plain);
        ensure!(names.len() == spellings(str::to_owned).len(), "two targets' names differ only in case or spaces");
        let policy = Policy::load(script, &case.params, &mut Files::default())?;
        let workers = targets.iter().enumerate().map(TargetFacts::worker).collect();
        let pool = Pool::new(
            "test",
            (&Config::default(), &PoolConfig::default()),
            policy.into(),
            workers,
            PoolState::default(),
        );
        let routing = case.request.stage(&pool, targets)?;
        let decide = || outcome(&pool, &routing, targets);

        match &case.expect {
            Expected::One(expected) => check_in_turn(std::slice::from_ref(expected), decide),
            Expected::InTurn(expected) => check_in_turn(expected, decide),
            Expected::Shares(shares) => check_shares(shares, &names, decide),
        }
    }
}

fn check_in_turn(outcomes: &[String], decide: impl Fn() -> Result<String>) -> Result<()> {
    ensure!(!outcomes.is_empty(), "it expects nothing");
    for (turn, expected) in (1..).zip(outcomes) {
        let got = decide()?;
        let which = if outcomes.len() > 1 { format!(" for request {turn}") } else { String::new() };
        ensure!(matches(&got, expected), "expected `{expected}`{which}, got `{got}`");
    }
    Ok(())
}

fn check_shares(
    shares: &BTreeMap<String, f64>,
    names: &BTreeSet<String>,
    decide: impl Fn() -> Result<String>,
) -> Result<()> {
    ensure!(!shares.is_empty(), "it expects nothing");
    let seen = (0..DRAWS).map(|_| decide()).collect::<Result<Vec<_>>>()?;
    for (expected, share) in shares {
        let got = seen.iter().filter(|got| matches(got, expected)).count() as f64 / DRAWS as f64;
        // A misspelt name would always meet a share of 0.
        let is_known = |leg: &str| names.contains(leg) || verdict(leg).is_some();
        ensure!(got > 0.0 || plain(expected).split(" + ").all(is_known), "`{expected}` names no target");
        let tolerance = if share.fract() == 0.0 { 0.0 } else { TOLERANCE };
        ensure!((got - share).abs() <= tolerance, "expected `{expected}` for {share} of requests, got {got}");
    }
    Ok(())
}

/// `hold` and `reject` match with or without their number.
fn matches(got: &str, expected: &str) -> bool {
    let (got, expected) = (plain(got), plain(expected));
    got == expected || verdict(&got) == Some(&expected)
}

fn verdict(outcome: &str) -> Option<&str> {
    outcome.split(' ').next().filter(|word| ["hold", "reject"].contains(word))
}

/// In lower case, and with single spaces.
fn plain(outcome: &str) -> String {
    Vec::from_iter(outcome.to_lowercase().replace('+', " + ").split_whitespace()).join(" ")
}

fn outcome(pool: &Pool, routing: &RoutingRequest, targets: &[TargetFacts]) -> Result<String> {
    let decision = pool.decide(routing, NOW);
    if let Some(error) = pool.state.script_errors.last.lock().take() {
        bail!(error);
    }
    Ok(match decision {
        Decision::Hold(hold) => format!("hold {}", hold.order),
        Decision::Refuse(refusal) => format!("reject {}", refusal.status.as_u16()),
        Decision::Go(placement) => {
            let legs = placement.prefill.iter().chain([&placement.main]);
            legs.map(|lease| &*targets[lease.target().slot].name).collect::<Vec<_>>().join(" + ")
        }
    })
}

impl TargetFacts {
    fn worker((index, facts): (usize, &Self)) -> Arc<Worker> {
        let config = WorkerConfig::new(format!("http://target-{index}").parse().expect("a URL"), facts.role);
        let config = WorkerConfig {
            dp_start_rank: facts.rank,
            weight: facts.weight,
            kv_tokens: facts.kv_tokens,
            labels: facts.labels.clone(),
            ..config
        };
        let status = if facts.down { Status::Down("by the case".into()) } else { Status::Up };
        Arc::new(Worker { status, ..Worker::assumed(config, facts.engine.unwrap_or(Engine::Vllm)) })
    }
}

impl RequestFacts {
    /// Builds the request, and puts the pool in the stated condition.
    fn stage(&self, pool: &Pool, targets: &[TargetFacts]) -> Result<RoutingRequest> {
        let ends: BTreeSet<_> =
            targets.iter().filter_map(|facts| facts.cached_tokens).chain([self.shared_tokens]).collect();
        let longest = ends.last().copied().unwrap_or(0);
        let blocks: Vec<_> =
            ends.into_iter().filter(|end| *end > 0).map(|end| Block { hash: end.into(), end }).collect();
        let prefix = |tokens: u32| &blocks[..blocks.partition_point(|block| block.end <= tokens)];
        let tokens = self.tokens.unwrap_or(longest.max(100));
        ensure!(tokens >= longest, "more tokens are cached than the request has");

        let fleet = &pool.state.fleet;
        for (slot, facts) in targets.iter().enumerate() {
            let load = &mut fleet.loads.lock().slots[slot];
            let (requests, tokens) = (facts.inflight.unwrap_or(0.0), facts.outside_tokens.unwrap_or(0.0));
            load.outside = Outside { requests, tokens, at: NOW };
            let own_tokens = facts.queued_tokens.unwrap_or(tokens) - tokens;
            ensure!(own_tokens >= 0.0, "`queued_tokens` includes `outside_tokens`, so it cannot be less");
            load.backlog.push(Job { id: 0, tokens: own_tokens, visible: true }, NOW, 1.0);
            load.active_tokens = facts.active_tokens.unwrap_or(0.0);
            (load.reading.waiting, load.reading.kv_usage) =
                (facts.waiting.unwrap_or(0.0), facts.kv_usage.unwrap_or(0.0));
            load.turn = facts.turn;
            load.held_tokens = facts.held_tokens.unwrap_or(0.0);
            let index = &mut fleet.index.lock();
            prefix(facts.cached_tokens.unwrap_or(0)).iter().for_each(|block| index.store(slot, block.hash, 1));
        }
        ensure!(
            targets.iter().any(|facts| facts.cached_tokens.unwrap_or(0) >= self.shared_tokens),
            "no target has the shared tokens cached"
        );
        (0..self.shared_uses.unwrap_or(100))
            .for_each(|_| fleet.index.lock().count_use(prefix(self.shared_tokens), tokens));
        fleet.waiting.store(self.queue_length, Ordering::Relaxed);
        let tenant = self.tenant.as_deref().map(Arc::<str>::from);
        fleet.loads.lock().by_tenant.extend(tenant.clone().map(|tenant| (tenant, self.tenant_inflight)));

        let mut body = self.body.clone();
        let stated = [
            ("model", self.model.clone().into()),
            ("routed_dp_rank", self.rank.into()),
            ("session_id", self.session.clone().into()),
        ];
        body.extend(
            stated.into_iter().filter(|(_, value)| *value != Value::Null).map(|(key, value)| (key.into(), value)),
        );
        let headers = self.headers.iter().map(|(name, value)| Ok((name.parse()?, value.parse()?)));
        let route = self.path.as_ref().map_or(Some(route::CHAT), |path| Route::find(&Method::POST, path));
        let route = route.context("`path` is not an inference route")?;
        let request =
            Request::parse(route, headers.collect::<Result<HeaderMap>>()?, serde_json::to_vec(&body)?.into(), tenant);
        let request = Request {
            prompt: Prompt { tokens, blocks }.into(),
            ..request.map_err(|refusal| anyhow::anyhow!(refusal.message))?
        };
        let routing = pool.routing(request.into(), NOW - f64::from(self.waited_ms) / 1e3);
        Ok(RoutingRequest {
            gap_tokens: self.gap_tokens.unwrap_or(routing.gap_tokens),
            attempt: self.attempt.unwrap_or(1),
            ..routing
        })
    }
}
