//! The figures that requests add to. Each pool has its own, so that they go when it does.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts};

use super::ledger::Ledger;
use super::recent::Recent;
use super::sides::{Comparison, SideFigures};
use super::summary::Summary;
use crate::policy::Policy;

/// From a cache hit on a small model to an hour-long generation.
const LATENCY_BUCKETS: [f64; 20] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.175, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 40.0, 90.0, 240.0, 900.0,
    3600.0,
];
const GAP_BUCKETS: [f64; 12] = [0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

/// Each request that is open or queued in a pool holds a copy of that pool's token.
pub type DemandToken = Arc<()>;

pub struct PoolMetrics {
    pub ledger: Ledger,
    /// By cause.
    pub errors: IntCounterVec,
    pub retries: IntCounter,
    pub resumes: IntCounter,
    pub missing_transfers: IntCounter,
    pub queue_wait: Histogram,
    pub first_token: Histogram,
    pub token_gap: Histogram,
    pub duration: Histogram,
    pub recent: Recent,
    pub demand_token: DemandToken,
    demand: IntGauge,
    comparison: ArcSwapOption<Comparison>,
}

impl PoolMetrics {
    /// Requests that reach no pool are counted under the empty name.
    pub fn new(pool: &str) -> Self {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("shunter").const_label("pool", pool);
        let counter = |name, help| IntCounter::with_opts(opts(name, help)).expect("a valid name");
        let counters = |name, help, labels: &[&str]| IntCounterVec::new(opts(name, help), labels).expect("valid names");
        let histogram = |name, help, buckets: &[f64]| {
            Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(buckets.into())).expect("a valid name")
        };
        // With a bucket of their own, requests that were never held do not seem to have waited a few milliseconds.
        let wait_buckets = [&[0.0][..], &LATENCY_BUCKETS].concat();
        Self {
            ledger: Ledger::default(),
            errors: counters("errors_total", "Requests that the gateway refused or cut short.", &["cause"]),
            retries: counter("retries_total", "Attempts after a request's first."),
            resumes: counter("resumes_total", "Times that a stream went on at another worker."),
            missing_transfers: counter("missing_transfers_total", "NIXL prefill replies without transfer parameters."),
            queue_wait: histogram("queue_wait_seconds", "Time in the queue behind `hold`.", &wait_buckets),
            first_token: histogram(
                "time_to_first_token_seconds",
                "From arrival to a stream's first token.",
                &LATENCY_BUCKETS,
            ),
            token_gap: histogram("inter_token_seconds", "Between two chunks of a stream.", &GAP_BUCKETS),
            duration: histogram("request_duration_seconds", "From arrival to the answer's end.", &LATENCY_BUCKETS),
            recent: Recent::default(),
            comparison: ArcSwapOption::empty(),
            demand_token: DemandToken::default(),
            demand: IntGauge::with_opts(opts("demand_requests", "Requests that are at a worker or waiting for one."))
                .expect("a valid name"),
        }
    }

    pub fn count(&self, summary: Summary) {
        self.ledger.enter(&summary);
        if let Some(cause) = summary.cause {
            self.errors.with_label_values(&[cause]).inc();
        }
        if summary.pool.is_none() {
            return self.recent.push(summary);
        }
        if let Some(side) = summary.side
            && let Some(comparison) = &*self.comparison.load()
        {
            comparison.count(side, &summary);
        }
        self.queue_wait.observe(summary.queued);
        self.duration.observe(summary.duration);
        for (counter, count) in [(&self.retries, summary.attempts.saturating_sub(1)), (&self.resumes, summary.resumes)]
        {
            if count > 0 {
                counter.inc_by(count.into());
            }
        }
        self.recent.push(summary);
    }

    /// Starts the comparison anew if either side has changed, and ends it if the candidate has gone.
    pub fn follow(&self, pool: &str, policy: &Policy) {
        if self.comparison.load().as_ref().map(|running| running.identity) != Comparison::identity_of(policy) {
            self.comparison.store(Comparison::new(pool, policy).map(Arc::new));
        }
    }

    pub fn sides(&self) -> Option<[SideFigures; 2]> {
        self.comparison.load().as_ref().map(|comparison| comparison.figures())
    }

    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        fn boxed<C: Collector + Clone + 'static>(collector: &C) -> Box<dyn Collector> {
            Box::new(collector.clone())
        }
        self.demand.set(Arc::strong_count(&self.demand_token) as i64 - 1);
        let counters = [&self.retries, &self.resumes, &self.missing_transfers];
        let histograms = [&self.queue_wait, &self.first_token, &self.token_gap, &self.duration];
        [boxed(&self.errors)]
            .into_iter()
            .chain(counters.map(boxed))
            .chain(histograms.map(boxed))
            .chain([boxed(&self.demand)])
            .chain(self.comparison.load().iter().flat_map(|comparison| comparison.collectors()))
            .collect()
    }
}
