//! A script's table of cases. Each runs the request hook, if there is one, puts a fleet in a stated condition and asks
//! the real scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::edits::ExpectedEdits;
use super::stage::{NOW, RequestFacts, TargetFacts};
use crate::config::{Config, Files, PoolConfig};
use crate::error::Refusal;
use crate::policy::{HookOutcome, HookStop, Policy, RoutingRequest};
use crate::scheduler::{Decision, Pool, PoolState};

const UNCHANGED: &str = "unchanged";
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
#[serde(
    untagged,
    expecting = "expected an outcome, a list of them in turn, a table of their shares, or a table of `fields`, `no_fields`, `headers`, `no_headers`, `model`, `tag` and `batch`"
)]
enum Expected {
    One(String),
    InTurn(Vec<String>),
    Shares(BTreeMap<String, f64>),
    Edits(ExpectedEdits),
}

impl Table {
    /// Fails with what the script at `script` did instead.
    pub fn check(&self, case: &Case, script: &str) -> Result<()> {
        fastrand::seed(0);
        let targets = case.targets.as_ref().unwrap_or(&self.targets);
        let spellings = |spell: fn(&str) -> String| BTreeSet::from_iter(targets.iter().map(|facts| spell(&facts.name)));
        let names = spellings(plain);
        ensure!(names.len() == spellings(str::to_owned).len(), "two targets' names differ only in case or spaces");
        let policy = Policy::load(script, &case.params, &mut Files::default())?;
        ensure!(!targets.is_empty() || policy.request_hook.is_some(), "the case has no targets");
        let workers = targets.iter().enumerate().map(TargetFacts::worker).collect();
        let pool = Pool::new(
            "test",
            (&Config::default(), &PoolConfig::default()),
            policy.into(),
            workers,
            PoolState::default(),
        );
        let (routing, conditions) = case.request.stage(&pool, targets)?;
        let Hooked { routing, refusal, steps } = run_hook(&pool.policy, routing)?;
        let decide = || match &refusal {
            Some(refusal) => Ok(format!("reject {}", refusal.status.as_u16())),
            None if targets.is_empty() => Ok(describe(&steps)),
            None => {
                let routing = RoutingRequest { draw: fastrand::u64(..), ..routing.clone() };
                outcome(&pool, pool.decide(&routing, &conditions, NOW), targets)
            }
        };

        match &case.expect {
            Expected::One(expected) if plain(expected) == UNCHANGED && refusal.is_none() => {
                check_in_turn(std::slice::from_ref(expected), || Ok(describe(&steps)))
            }
            Expected::One(expected) => check_in_turn(std::slice::from_ref(expected), decide),
            Expected::InTurn(expected) => check_in_turn(expected, decide),
            Expected::Shares(shares) => check_shares(shares, &names, decide),
            Expected::Edits(_) if refusal.is_some() => bail!("expected edits, got `{}`", decide()?),
            Expected::Edits(expected) => expected.check(&routing.request),
        }
    }
}

/// A case's request once it has been through the hook.
struct Hooked {
    routing: RoutingRequest,
    refusal: Option<Refusal>,
    steps: Vec<String>,
}

fn run_hook(policy: &Policy, mut routing: RoutingRequest) -> Result<Hooked> {
    let Some(hook) = &policy.request_hook else { return Ok(Hooked { routing, refusal: None, steps: Vec::new() }) };
    let staged = Arc::into_inner(routing.request).expect("a staged request has one owner");
    let stated_prompt = staged.prompt.clone();
    let HookOutcome { mut request, result, steps } = hook.explain(staged);
    request.prompt = stated_prompt;
    routing.request = request.into();
    match result {
        Err(HookStop::Failed(error)) => bail!(error),
        result => Ok(Hooked { routing, refusal: result.err().map(|stop| stop.refusal()), steps }),
    }
}

fn describe(steps: &[String]) -> String {
    if steps.is_empty() { UNCHANGED.into() } else { steps.join("; ") }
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

/// `hold` and `reject` match with or without their number, and `hold` with or without its class.
fn matches(got: &str, expected: &str) -> bool {
    let (got, expected) = (plain(got), plain(expected));
    let (outcome, class) = got.split_once(" in class ").unwrap_or((&got, "0"));
    let (expected, expected_class) = expected.split_once(" in class ").unwrap_or((&expected, class));
    (outcome == expected || verdict(outcome) == Some(expected)) && class == expected_class
}

fn verdict(outcome: &str) -> Option<&str> {
    outcome.split(' ').next().filter(|word| ["hold", "reject"].contains(word))
}

/// In lower case, and with single spaces.
fn plain(outcome: &str) -> String {
    Vec::from_iter(outcome.to_lowercase().replace('+', " + ").split_whitespace()).join(" ")
}

fn outcome(pool: &Pool, decision: Decision, targets: &[TargetFacts]) -> Result<String> {
    if let Some(error) = pool.state.script_errors.last.lock().take() {
        bail!(error);
    }
    Ok(match decision {
        Decision::Hold(hold) if hold.class != 0.0 => format!("hold {} in class {}", hold.order, hold.class),
        Decision::Hold(hold) => format!("hold {}", hold.order),
        Decision::Refuse(refusal) => format!("reject {}", refusal.status.as_u16()),
        Decision::Go(placement) => {
            let legs = placement.prefill.iter().chain([&placement.main]);
            legs.map(|lease| &*targets[lease.target().slot].name).collect::<Vec<_>>().join(" + ")
        }
    })
}
