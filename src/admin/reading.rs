//! A pool's running totals at one instant, and what two such readings say of the time between them.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;

use http::StatusCode;
use prometheus::Histogram;
use prometheus::core::{Collector, Metric};
use serde::{Deserialize, Serialize};

use crate::clock::Seconds;
use crate::config::Role;
use crate::control::ServedPool;
use crate::fleet::{self, Totals};
use crate::observe::{PoolMetrics, quantile};

/// What is counted for a request whose client has left. It is not an error that anyone got.
const CLIENT_LEFT: u16 = 499;
/// A first token is late after this long, as in the shipped alert. It is one of the histogram's bounds.
pub const LATE: Seconds = 10.0;

#[derive(Default)]
pub struct Reading {
    pub outcomes: Outcomes,
    first_token: Buckets,
    duration: Buckets,
    queue_wait: Buckets,
    /// In the pool's order.
    targets: Vec<TargetReading>,
    held: usize,
    waiting_for_room: usize,
}

struct TargetReading {
    id: u64,
    is_up: bool,
    /// A decode target is sent prompts that another has computed, so its hits are left out of the pool's.
    prefills: bool,
    kv_usage: f64,
    live_share: f64,
    totals: Totals,
}

/// What has become of a pool's requests, since the start or within some time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outcomes {
    /// The requests that have ended, by their status.
    pub statuses: BTreeMap<u16, u64>,
    /// Those that the gateway itself refused or cut, by cause.
    pub causes: BTreeMap<String, u64>,
    /// Those that got 429, by tenant.
    pub limited_tenants: BTreeMap<String, u64>,
    /// Those that left the pool for a fallback, by cause.
    pub fallbacks: BTreeMap<String, u64>,
    /// The streams that have had a first token, and those of them that waited over ten seconds for it.
    pub streams: u64,
    pub late_streams: u64,
    pub retries: u64,
    pub resumes: u64,
    pub script_errors: u64,
}

/// One point of a pool's charts. A figure that is not known is NaN, which JSON gives as null.
#[derive(Clone, Serialize)]
pub struct Figures {
    /// Requests a second.
    ended: f32,
    failed: f32,
    first_token_p50: f32,
    first_token_p95: f32,
    duration_p50: f32,
    duration_p95: f32,
    queue_wait_p95: f32,
    held: usize,
    waiting_for_room: usize,
    /// Means over the targets that are up.
    kv_usage: f32,
    live_share: f32,
    #[serde(flatten)]
    hits: Hits,
}

/// What one target has done lately.
#[derive(Serialize)]
pub struct Trend {
    /// Requests sent to it, a second.
    rate: f32,
    failures: u64,
    #[serde(flatten)]
    hits: Hits,
}

/// The part of the prompt tokens that was cached.
#[derive(Clone, Serialize)]
struct Hits {
    predicted: f32,
    reported: f32,
}

/// Each upper bound of a histogram, with the count up to it.
#[derive(Default)]
struct Buckets(Vec<(Seconds, u64)>);

impl Reading {
    pub fn of_pool(ServedPool { pool, metrics, .. }: &ServedPool, now: Seconds) -> Self {
        let targets = pool.targets.iter().map(|target| {
            let load = pool.state.fleet.load(target, now);
            TargetReading {
                id: target.id,
                is_up: target.worker.status == fleet::Status::Up,
                prefills: target.worker.role != Role::Decode,
                kv_usage: load.kv_usage,
                live_share: load.live_share,
                totals: load.totals,
            }
        });
        let mut reading = Self {
            targets: targets.collect(),
            held: pool.state.waiting(),
            waiting_for_room: pool.state.waiting_for_room(),
            ..Self::of_metrics(metrics)
        };
        reading.outcomes.script_errors = pool.state.script_errors.count.load(Ordering::Relaxed);
        reading
    }

    pub fn of_metrics(metrics: &PoolMetrics) -> Self {
        let first_token = Buckets::of(&metrics.first_token);
        let streams = first_token.up_to(Seconds::INFINITY);
        Self {
            outcomes: Outcomes { streams, late_streams: streams - first_token.up_to(LATE), ..Outcomes::of(metrics) },
            first_token,
            duration: Buckets::of(&metrics.duration),
            queue_wait: Buckets::of(&metrics.queue_wait),
            ..Self::default()
        }
    }

    pub fn figures_since(&self, before: &Self, elapsed: Seconds) -> Figures {
        let outcomes = self.outcomes.since(&before.outcomes);
        let first_token = self.first_token.since(&before.first_token);
        let duration = self.duration.since(&before.duration);
        let prefilled = Vec::from_iter(self.growth(before).filter(|(it, _)| it.prefills).map(|(_, growth)| growth));
        let up = || self.targets.iter().filter(|target| target.is_up);
        let mean = |read: fn(&TargetReading) -> f64| (up().map(read).sum::<f64>() / up().count() as f64) as f32;
        Figures {
            ended: (outcomes.ended() as f64 / elapsed) as f32,
            failed: (outcomes.failed() as f64 / elapsed) as f32,
            first_token_p50: first_token.quantile(0.5),
            first_token_p95: first_token.quantile(0.95),
            duration_p50: duration.quantile(0.5),
            duration_p95: duration.quantile(0.95),
            queue_wait_p95: self.queue_wait.since(&before.queue_wait).quantile(0.95),
            held: self.held,
            waiting_for_room: self.waiting_for_room,
            kv_usage: mean(|target| target.kv_usage),
            live_share: mean(|target| target.live_share),
            hits: Hits::of(&prefilled),
        }
    }

    /// One for each target, in the pool's order.
    pub fn trends_since(&self, before: &Self, elapsed: Seconds) -> Vec<Trend> {
        let trend = |(_, growth): (_, Totals)| Trend {
            rate: (growth.requests as f64 / elapsed) as f32,
            failures: growth.failures,
            hits: Hits::of(&[growth]),
        };
        self.growth(before).map(trend).collect()
    }

    /// Each target, with what has been added to its totals.
    fn growth(&self, before: &Self) -> impl Iterator<Item = (&TargetReading, Totals)> {
        let former: HashMap<_, _> = before.targets.iter().map(|target| (target.id, target.totals)).collect();
        self.targets.iter().map(move |target| {
            let before = former.get(&target.id).copied().unwrap_or_default();
            let grown = |read: fn(&Totals) -> u64| read(&target.totals).saturating_sub(read(&before));
            let growth = Totals {
                requests: grown(|it| it.requests),
                failures: grown(|it| it.failures),
                ejections: grown(|it| it.ejections),
                prompt_tokens: grown(|it| it.prompt_tokens),
                predicted_cached_tokens: grown(|it| it.predicted_cached_tokens),
                reported_tokens: grown(|it| it.reported_tokens),
                reported_cached_tokens: grown(|it| it.reported_cached_tokens),
            };
            (target, growth)
        })
    }
}

impl Outcomes {
    fn of(metrics: &PoolMetrics) -> Self {
        let mut outcomes = Self { retries: metrics.retries.get(), resumes: metrics.resumes.get(), ..Self::default() };
        for (labels, row) in metrics.ledger.rows(|_| true) {
            for ((_, status), count) in row.requests {
                *outcomes.statuses.entry(status.as_u16()).or_default() += count;
                if let Some(tenant) = labels.tenant.as_deref().filter(|_| status == StatusCode::TOO_MANY_REQUESTS) {
                    *outcomes.limited_tenants.entry(tenant.into()).or_default() += count;
                }
            }
            for (cause, count) in row.fallbacks {
                *outcomes.fallbacks.entry(cause.into()).or_default() += count;
            }
        }
        for series in metrics.errors.collect().iter().flat_map(|family| family.get_metric()) {
            if let Some(cause) = series.get_label().iter().find(|label| label.name() == "cause") {
                outcomes.causes.insert(cause.value().into(), series.get_counter().get_value() as u64);
            }
        }
        outcomes
    }

    pub fn since(&self, before: &Self) -> Self {
        Self {
            statuses: growth(&self.statuses, &before.statuses),
            causes: growth(&self.causes, &before.causes),
            limited_tenants: growth(&self.limited_tenants, &before.limited_tenants),
            fallbacks: growth(&self.fallbacks, &before.fallbacks),
            streams: self.streams.saturating_sub(before.streams),
            late_streams: self.late_streams.saturating_sub(before.late_streams),
            retries: self.retries.saturating_sub(before.retries),
            resumes: self.resumes.saturating_sub(before.resumes),
            script_errors: self.script_errors.saturating_sub(before.script_errors),
        }
    }

    pub fn ended(&self) -> u64 {
        self.statuses.values().sum()
    }

    pub fn failed(&self) -> u64 {
        self.errors().map(|(_, count)| count).sum()
    }

    /// Each status of 400 or above that clients got, with its count.
    pub fn errors(&self) -> impl Iterator<Item = (u16, u64)> {
        self.statuses.range(400..).map(|(status, count)| (*status, *count)).filter(|(status, _)| *status != CLIENT_LEFT)
    }
}

/// The counts that have grown, each by how much.
fn growth<K: Ord + Clone>(now: &BTreeMap<K, u64>, before: &BTreeMap<K, u64>) -> BTreeMap<K, u64> {
    let grown = now.iter().map(|(key, count)| (key.clone(), count.saturating_sub(*before.get(key).unwrap_or(&0))));
    grown.filter(|(_, count)| *count > 0).collect()
}

impl Hits {
    fn of(growths: &[Totals]) -> Self {
        let sum = |read: fn(&Totals) -> u64| growths.iter().map(read).sum::<u64>() as f32;
        let predicted = sum(|it| it.predicted_cached_tokens);
        Self {
            // A script that does not ask the prefix index makes no prediction.
            predicted: if predicted > 0.0 { predicted / sum(|it| it.prompt_tokens) } else { f32::NAN },
            reported: sum(|it| it.reported_cached_tokens) / sum(|it| it.reported_tokens),
        }
    }
}

impl Buckets {
    fn of(histogram: &Histogram) -> Self {
        let metric = histogram.metric();
        let buckets = metric.get_histogram().get_bucket();
        Self(buckets.iter().map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect())
    }

    fn since(&self, before: &Self) -> Self {
        let former = before.0.iter().map(|(_, count)| *count).chain(std::iter::repeat(0));
        Self(self.0.iter().zip(former).map(|((bound, count), former)| (*bound, count.saturating_sub(former))).collect())
    }

    fn up_to(&self, most: Seconds) -> u64 {
        self.0.iter().rfind(|(bound, _)| *bound <= most).map_or(0, |(_, count)| *count)
    }

    fn quantile(&self, share: f64) -> f32 {
        let count = self.up_to(Seconds::INFINITY);
        let buckets = self.0.iter().map(|(bound, count)| (*bound, *count as f64));
        quantile(buckets, count as f64, share).map_or(f32::NAN, |seconds| seconds as f32)
    }
}
