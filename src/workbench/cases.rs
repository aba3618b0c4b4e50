//! A policy's table of cases. Each puts a fleet in a stated condition and asks the real scheduler.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::stage::{NOW, RequestFacts, TargetFacts};
use crate::config::{Config, Files, PoolConfig};
use crate::policy::Policy;
use crate::scheduler::{Decision, Pool, PoolState};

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
        let (routing, conditions) = case.request.stage(&pool, targets)?;
        let decide = || outcome(&pool, pool.decide(&routing, &conditions, NOW), targets);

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

fn outcome(pool: &Pool, decision: Decision, targets: &[TargetFacts]) -> Result<String> {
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
