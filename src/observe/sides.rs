//! The figures of a pool's policy beside those of its candidate.

use prometheus::core::{Collector, Metric};
use prometheus::{Histogram, HistogramOpts, IntCounter, Opts};
use serde::{Deserialize, Serialize};

use super::summary::{Summary, Usage};
use crate::clock::Seconds;
use crate::policy::{Policy, Side};

/// Buckets from 5 ms to about an hour. They are this fine so that two sides' quantiles can be told apart.
const FIRST_BOUND: Seconds = 0.005;
const GROWTH: f64 = 1.25;
const BUCKETS: usize = 61;

/// It lasts for as long as both scripts, their parameters and the share stay as they are.
pub struct Comparison {
    pub(super) identity: (u64, u64, f64),
    sides: [SideMetrics; 2],
}

struct SideMetrics {
    side: Side,
    policy: String,
    share: f64,
    errors: IntCounter,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    first_token: Histogram,
    duration: Histogram,
    requests: IntCounter,
}

#[derive(Serialize, Deserialize)]
pub struct SideFigures {
    pub side: String,
    pub policy: String,
    pub share: f64,
    pub requests: u64,
    pub errors: u64,
    /// Of the answers that say how much of their prompts was cached.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub first_token: Latency,
    pub duration: Latency,
}

#[derive(Serialize, Deserialize)]
pub struct Latency {
    pub mean: Option<Seconds>,
    pub p50: Option<Seconds>,
    pub p95: Option<Seconds>,
}

impl Comparison {
    /// `None` if the policy has no candidate.
    pub(super) fn identity_of(policy: &Policy) -> Option<(u64, u64, f64)> {
        policy.candidate.as_ref().map(|candidate| (policy.fingerprint, candidate.policy.fingerprint, candidate.share))
    }

    pub(super) fn new(pool: &str, policy: &Policy) -> Option<Self> {
        let candidate = policy.candidate.as_ref()?;
        let sides = [
            SideMetrics::new(pool, Side::Current, &policy.name, 1.0 - candidate.share),
            SideMetrics::new(pool, Side::Candidate, &candidate.policy.name, candidate.share),
        ];
        Some(Self { identity: Self::identity_of(policy)?, sides })
    }

    pub(super) fn count(&self, side: Side, summary: &Summary) {
        let metrics = &self.sides[side as usize];
        metrics.requests.inc();
        // A policy that refuses requests must not look quick for it.
        if summary.cause.is_some() || summary.status.is_server_error() {
            return metrics.errors.inc();
        }
        // One whose client gave up counts for the time that it had waited.
        metrics.duration.observe(summary.duration);
        if let Some(wait) = summary.first_token {
            metrics.first_token.observe(wait);
        }
        if let Usage { prompt: Some(prompt), cached: Some(cached), .. } = summary.usage {
            metrics.prompt_tokens.inc_by(prompt);
            metrics.cached_tokens.inc_by(cached);
        }
    }

    pub(super) fn figures(&self) -> [SideFigures; 2] {
        self.sides.each_ref().map(|metrics| SideFigures {
            side: metrics.side.name().into(),
            policy: metrics.policy.clone(),
            share: metrics.share,
            requests: metrics.requests.get(),
            errors: metrics.errors.get(),
            prompt_tokens: metrics.prompt_tokens.get(),
            cached_tokens: metrics.cached_tokens.get(),
            first_token: Latency::of(&metrics.first_token),
            duration: Latency::of(&metrics.duration),
        })
    }

    pub(super) fn collectors(&self) -> Vec<Box<dyn Collector>> {
        let mut collectors = Vec::<Box<dyn Collector>>::new();
        for metrics in &self.sides {
            let counters = [&metrics.requests, &metrics.errors, &metrics.prompt_tokens, &metrics.cached_tokens];
            collectors.extend(counters.map(|counter| Box::new(counter.clone()) as _));
            collectors.extend([&metrics.first_token, &metrics.duration].map(|it| Box::new(it.clone()) as _));
        }
        collectors
    }
}

impl SideMetrics {
    fn new(pool: &str, side: Side, policy: &str, share: f64) -> Self {
        let opts = |name: &str, help: &str| {
            let opts = Opts::new(name, help).namespace("shunter_side").const_label("pool", pool);
            opts.const_label("side", side.name()).const_label("policy", policy)
        };
        let counter = |name, help| IntCounter::with_opts(opts(name, help)).expect("a valid name");
        let histogram = |name, help| {
            let buckets = prometheus::exponential_buckets(FIRST_BOUND, GROWTH, BUCKETS).expect("growing bounds");
            Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(buckets)).expect("a valid name")
        };
        Self {
            side,
            policy: policy.into(),
            share,
            requests: counter("requests_total", "Requests that have ended."),
            errors: counter("errors_total", "Those that the gateway refused or cut, or that got a server error."),
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens of the answers that report cache hits."),
            cached_tokens: counter("cached_tokens_total", "Those that were cached."),
            first_token: histogram("time_to_first_token_seconds", "From arrival to a stream's first token."),
            duration: histogram("request_duration_seconds", "From arrival to the answer's end."),
        }
    }
}

impl Latency {
    fn of(histogram: &Histogram) -> Self {
        let metric = histogram.metric();
        let histogram = metric.get_histogram();
        let count = histogram.get_sample_count() as f64;
        let buckets = || histogram.get_bucket().iter().map(|it| (it.upper_bound(), it.cumulative_count() as f64));
        let mean = (count > 0.0).then(|| histogram.get_sample_sum() / count);
        Self { mean, p50: quantile(buckets(), count, 0.5), p95: quantile(buckets(), count, 0.95) }
    }
}

/// The value that a `share` of `count` samples lie below, from each bucket's upper bound and the samples up to it. As
/// Prometheus does, this takes the samples of a bucket to be spread evenly over it.
pub fn quantile(buckets: impl Iterator<Item = (f64, f64)>, count: f64, share: f64) -> Option<f64> {
    let (mut lower, mut below) = (0.0, 0.0);
    for (upper, within) in buckets.filter(|_| count > 0.0) {
        if within >= share * count {
            return Some(lower + (upper - lower) * (share * count - below) / (within - below));
        }
        (lower, below) = (upper, within);
    }
    (count > 0.0).then_some(lower)
}
