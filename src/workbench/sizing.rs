//! Finds the fewest workers with which a pool meets a goal for latency.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::figures::{Latency, quantile};
pub use super::growth::Tier;
use super::model::PoolModel;
use super::scenario::Scenario;
use super::workload::{Arrival, Workload};
use super::{parallel, replay, users};
use crate::clock::Seconds;
use crate::config::{Config, Role};
use crate::error::Diagnostic;
use crate::policy::Policy;

/// With fewer, a 95th percentile rests on under ten requests.
pub const LEAST_REQUESTS: usize = 200;
/// A trace must last this many times the goal for a first token, or a fleet that falls behind could still meet it.
const SPAN_IN_FIRST_TOKENS: f64 = 30.0;
/// It must also last this many mean answers, or the engines never fill up as they would in service.
const SPAN_IN_ANSWERS: f64 = 5.0;
/// The trace is cut into this many parts. The first only warms the caches.
const PARTS: usize = 10;
const MAX_WORKERS: usize = 4096;
/// Twice the workers have helped if a time falls to this share.
const PROGRESS: f64 = 0.97;
/// A fleet is swamped if its first tokens take this many times the goal.
const SWAMPED: f64 = 5.0;
/// Without a goal of their own, decode workers may get this much slower than they are.
const DECODE_SLACK: f64 = 1.1;

/// The most that each 95th percentile may be.
#[derive(Clone, Copy)]
pub struct Goal {
    pub first_token: Seconds,
    pub per_token: Option<Seconds>,
}

/// The workers of each tier.
pub type Counts = Vec<usize>;

/// How one size of fleet did.
#[derive(Clone)]
pub struct Trial {
    /// The 95th percentiles. A request that was refused counts as an endless wait for its first token.
    pub first_token: Seconds,
    pub per_token: Seconds,
    /// That of the first tokens in the worst part of the trace.
    pub worst_first_token: Seconds,
    pub answer_mean: Seconds,
    pub hit_rate: f64,
    pub refused: usize,
    pub script_error: Option<Diagnostic>,
}

pub enum Finding {
    Enough(Counts),
    /// More workers have stopped helping, and these are the most that were tried.
    Unreachable(Counts),
    TooFewRequests,
    /// The trace would have to last at least this long.
    TooBrief(Seconds),
}

pub struct Sizing<'a> {
    pub tiers: Vec<Tier>,
    pub goal: Goal,
    pub trials: BTreeMap<Counts, Trial>,
    pub span: Seconds,
    scenario: &'a Scenario,
    policy: Arc<Policy>,
    config: &'a Config,
    traffic: f64,
    arrivals: Vec<Arrival>,
    on_trial: &'a (dyn Fn(&Counts) + Sync),
}

impl<'a> Sizing<'a> {
    /// `traffic` is a multiple of the scenario's users. `on_trial` is told of each size before it is tried.
    pub fn new(
        scenario: &'a Scenario,
        policy: Arc<Policy>,
        config: &'a Config,
        traffic: f64,
        goal: Goal,
        on_trial: &'a (dyn Fn(&Counts) + Sync),
    ) -> Self {
        let Range { start, end } = period(&scenario.arrivals);
        let arrivals = users::multiply(&scenario.arrivals, traffic);
        let tiers = Tier::all(&scenario.pool.workers);
        Self {
            tiers,
            goal,
            trials: BTreeMap::new(),
            span: end - start,
            scenario,
            policy,
            config,
            traffic,
            arrivals,
            on_trial,
        }
    }

    pub fn present(&self) -> Counts {
        self.tiers.iter().map(Tier::present).collect()
    }

    /// The requests on which the percentiles rest. Copies add nothing to them.
    pub fn requests(&self) -> usize {
        self.scenario.arrivals.len().min(self.arrivals.len())
    }

    pub fn search(&mut self) -> Finding {
        if self.requests() < LEAST_REQUESTS {
            return Finding::TooFewRequests;
        }
        if self.span < SPAN_IN_FIRST_TOKENS * self.goal.first_token {
            return Finding::TooBrief(SPAN_IN_FIRST_TOKENS * self.goal.first_token);
        }
        // A first token hardly depends on the number of decode workers, so they need a goal of their own.
        if self.goal.per_token.is_none() && self.tiers.iter().any(|tier| tier.role == Role::Decode) {
            let today = self.simulate(&self.present(), &self.scenario.arrivals);
            self.goal.per_token = Some(DECODE_SLACK * today.per_token).filter(|time| time.is_finite());
        }
        let mut counts = match self.grow() {
            Ok(counts) => counts,
            Err(finding) => return finding,
        };
        for tier in 0..counts.len() {
            counts[tier] = self.trim(&counts, tier);
        }
        self.try_all((0..counts.len()).flat_map(|tier| self.around(&counts, tier)).collect());

        // A smaller fleet whose only fault is that the trace ends before it has settled may well do.
        let smaller = (0..counts.len()).filter_map(|tier| self.trials.get(&with(&counts, tier, counts[tier] - 1)));
        if let Some(unsettled) = smaller.into_iter().find(|trial| self.is_quick(trial) && !self.is_settled(trial)) {
            return Finding::TooBrief(2.0 * SPAN_IN_ANSWERS * unsettled.answer_mean);
        }
        Finding::Enough(counts)
    }

    pub fn meets_goal(&self, trial: &Trial) -> bool {
        self.is_quick(trial) && self.is_settled(trial)
    }

    /// The trials that differ from `counts` in one tier alone, each with that tier's count, in order.
    pub fn curve(&self, counts: &Counts, tier: usize) -> Vec<(usize, &Trial)> {
        let along = self.trials.iter().filter(|(tried, _)| with(tried, tier, counts[tier]) == *counts);
        along.map(|(tried, trial)| (tried[tier], trial)).collect()
    }

    fn is_quick(&self, trial: &Trial) -> bool {
        trial.first_token <= self.goal.first_token && !self.has_slow_tokens(trial)
    }

    fn has_slow_tokens(&self, trial: &Trial) -> bool {
        self.goal.per_token.is_some_and(|most| trial.per_token > most)
    }

    fn is_settled(&self, trial: &Trial) -> bool {
        SPAN_IN_ANSWERS * trial.answer_mean <= self.span
    }

    /// Doubles the fleet until it meets the goal, or until two doublings in a row have not helped.
    fn grow(&mut self) -> Result<Counts, Finding> {
        let scaled = |tier: &Tier| {
            ((tier.present() as f64 * self.traffic).ceil() as usize).clamp(tier.least(), MAX_WORKERS.max(tier.least()))
        };
        let mut counts = Counts::from_iter(self.tiers.iter().map(scaled));
        let mut trial = self.trial(&counts);
        let mut in_vain = 0;
        while !self.meets_goal(&trial) {
            if in_vain == 2 || 2 * counts.iter().sum::<usize>() > MAX_WORKERS {
                let is_brief = trial.answer_mean.is_finite() && self.is_quick(&trial);
                return Err(if is_brief {
                    Finding::TooBrief(2.0 * SPAN_IN_ANSWERS * trial.answer_mean)
                } else {
                    Finding::Unreachable(counts)
                });
            }
            counts.iter_mut().for_each(|count| *count *= 2);
            let larger = self.trial(&counts);
            let has_helped = larger.refused < trial.refused
                || (trial.first_token > self.goal.first_token && larger.first_token < PROGRESS * trial.first_token)
                || (self.has_slow_tokens(&trial) && larger.per_token < PROGRESS * trial.per_token)
                || (!self.is_settled(&trial) && larger.answer_mean < PROGRESS * trial.answer_mean);
            in_vain = if has_helped { 0 } else { in_vain + 1 };
            trial = larger;
        }
        Ok(counts)
    }

    /// The fewest workers of one tier that meet the goal, given that `counts` do.
    fn trim(&mut self, counts: &Counts, tier: usize) -> usize {
        let mut too_few = self.tiers[tier].least() - 1;
        let mut enough = counts[tier];
        let mut meets_goal = |count| {
            let trial = self.trial(&with(counts, tier, count));
            self.meets_goal(&trial)
        };
        while enough - too_few > 1 {
            // A fleet that is far too small is slow to simulate, so the search comes from above.
            let count = too_few.midpoint(enough).max(enough * 2 / 3);
            if meets_goal(count) {
                enough = count;
            } else {
                too_few = count;
            }
        }
        // A size may pass by luck, as when round robin happens to keep each session on its worker.
        (enough..counts[tier]).find(|count| meets_goal(*count) && meets_goal(count + 1)).unwrap_or(counts[tier])
    }

    /// The sizes that show how one tier's count matters.
    fn around(&self, counts: &Counts, tier: usize) -> Vec<Counts> {
        let count = counts[tier];
        // A fleet that is swamped is slow to simulate, and a smaller one would show nothing more.
        let curve = self.curve(counts, tier);
        let swamped =
            curve.iter().rfind(|(tried, trial)| *tried < count && trial.first_token > SWAMPED * self.goal.first_token);
        let least = swamped.map_or(self.tiers[tier].least(), |(tried, _)| *tried);
        let near = [count * 3 / 4, count - 1, count + 1, count * 3 / 2, self.tiers[tier].present()];
        near.into_iter().filter(|count| *count >= least).map(|count| with(counts, tier, count)).collect()
    }

    fn trial(&mut self, counts: &Counts) -> Trial {
        self.try_all([counts.clone()].into());
        self.trials[counts].clone()
    }

    fn try_all(&mut self, sizes: BTreeSet<Counts>) {
        let untried = Vec::from_iter(sizes.into_iter().filter(|counts| !self.trials.contains_key(counts)));
        let trials = parallel::map(&untried, |counts| self.simulate(counts, &self.arrivals));
        self.trials.extend(untried.into_iter().zip(trials));
    }

    fn simulate(&self, counts: &Counts, arrivals: &[Arrival]) -> Trial {
        (self.on_trial)(counts);
        let workers = self.tiers.iter().zip(counts).flat_map(|(tier, count)| tier.workers(*count)).collect();
        let pool = PoolModel { workers, ..self.scenario.pool.clone() };
        let figures =
            replay::run(Workload::Open { arrivals, rate: 1.0 }, &pool, self.policy.clone(), self.config, |_| {});

        let Range { start, end } = period(arrivals);
        let mut parts = vec![Vec::new(); PARTS];
        for latency in figures.latencies {
            let part = ((latency.arrived - start) / (end - start) * PARTS as f64) as usize;
            parts[part.min(PARTS - 1)].push(latency);
        }
        let first_token = |latencies: &[Latency]| p95(latencies.iter().map(|latency| latency.first_token));
        // Cold caches are the replay's doing. But if much of the traffic comes at the start, it is a burst, and counts.
        let warm = if parts[0].len() > arrivals.len() / 4 { &parts[..] } else { &parts[1..] };
        let counted = warm.concat();
        Trial {
            first_token: first_token(&counted),
            per_token: p95(counted.iter().filter_map(|latency| latency.per_token)),
            worst_first_token: warm.iter().map(|part| first_token(part)).fold(0.0, f64::max),
            answer_mean: figures.total_mean,
            hit_rate: figures.hit_rate,
            refused: figures.errors,
            script_error: figures.last_script_error,
        }
    }
}

fn period(arrivals: &[Arrival]) -> Range<Seconds> {
    arrivals.first().map_or(0.0, |first| first.at)..arrivals.last().map_or(0.0, |last| last.at)
}

fn with(counts: &Counts, tier: usize, count: usize) -> Counts {
    let mut changed = counts.clone();
    changed[tier] = count;
    changed
}

fn p95(times: impl Iterator<Item = Seconds>) -> Seconds {
    let mut times = Vec::from_iter(times);
    times.sort_by(f64::total_cmp);
    quantile(&times, 0.95)
}
