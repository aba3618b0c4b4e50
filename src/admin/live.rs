//! The body of `/live`: the status, and what else the page shows. Its shape is the page's own, and may change.

use std::collections::BTreeMap;

use prometheus::Histogram;
use prometheus::core::{Collector, Metric};
use serde::Serialize;
use serde_json::{Value, json};

use super::status::Status;
use crate::clock::Seconds;
use crate::config::Files;
use crate::control::{Gateway, ServedPool, Snapshot};
use crate::error::Diagnostic;
use crate::fleet::Target;
use crate::observe::Ended;

/// The lines shown on each side of a mistake.
const CONTEXT: usize = 2;

#[derive(Serialize)]
pub struct Live {
    status: Status,
    /// By pool.
    activity: BTreeMap<String, Activity>,
    /// The numbered lines around the reload error.
    excerpt: Vec<(usize, String)>,
}

/// Counts run from the start, and the page takes their differences.
#[derive(Serialize)]
struct Activity {
    script: String,
    ended: f64,
    failed: f64,
    first_token: Buckets,
    duration: Buckets,
    queue_wait: Buckets,
    decisions: Vec<Value>,
}

/// Each upper bound, with the count up to it.
type Buckets = Vec<(Seconds, u64)>;

impl Live {
    pub fn of(gateway: &Gateway, snapshot: &Snapshot) -> Self {
        let status = Status::of(gateway, snapshot);
        Self {
            activity: snapshot.pools.iter().map(|pool| (pool.pool.name.to_string(), Activity::of(pool))).collect(),
            excerpt: status.reloads.error.as_ref().and_then(excerpt).unwrap_or_default(),
            status,
        }
    }
}

impl Activity {
    fn of(ServedPool { pool, metrics, .. }: &ServedPool) -> Self {
        let (mut ended, mut failed) = (0.0, 0.0);
        for series in metrics.requests.collect().iter().flat_map(|family| family.get_metric()) {
            let code = series.get_label().iter().find(|label| label.name() == "code").map_or("", |code| code.value());
            let count = series.get_counter().get_value();
            ended += count;
            failed += if code.starts_with('5') { count } else { 0.0 };
        }
        Self {
            script: pool.policy.text.clone(),
            ended,
            failed,
            first_token: buckets(&metrics.first_token),
            duration: buckets(&metrics.duration),
            queue_wait: buckets(&metrics.queue_wait),
            decisions: metrics.recent.list().iter().map(|ended| decision(ended, &pool.targets)).collect(),
        }
    }
}

fn buckets(histogram: &Histogram) -> Buckets {
    let metric = histogram.metric();
    metric.get_histogram().get_bucket().iter().map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect()
}

fn decision(ended: &Ended, targets: &[Target]) -> Value {
    let leg = |id| match targets.iter().find(|target| target.id == id) {
        Some(target) => json!({"url": target.worker.url(), "rank": target.rank()}),
        None => Value::Null,
    };
    json!({
        "id": String::from_utf8_lossy(&ended.id),
        "route": ended.route,
        "tenant": ended.tenant,
        "legs": Vec::from_iter(ended.prefill.into_iter().chain(ended.target).map(leg)),
        "attempts": ended.attempts,
        "tokens": ended.tokens,
        "predicted_cached_tokens": ended.predicted_cached_tokens,
        "at": ended.at,
        "queued": ended.queued,
        "first_token": ended.first_token,
        "duration": ended.duration,
        "status": ended.status.as_u16(),
        "cause": ended.cause,
    })
}

/// Only a script is quoted, since a config's lines may hold keys.
fn excerpt(error: &Diagnostic) -> Option<Vec<(usize, String)>> {
    let (line, _) = error.position.filter(|_| error.file.ends_with(".rhai"))?;
    let text = Files::default().read(&error.file).ok()?;
    let near = (1_usize..).zip(text.lines()).filter(|(number, _)| number.abs_diff(line) <= CONTEXT);
    Some(near.map(|(number, text)| (number, text.into())).collect())
}
