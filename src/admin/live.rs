//! The body of `/live`: the status, and what else the page shows. Its shape is the page's own, and may change.

use std::collections::BTreeMap;

use prometheus::Histogram;
use prometheus::core::Metric;
use serde::Serialize;
use serde_json::{Value, json};

use super::status::Status;
use crate::clock::Seconds;
use crate::config::Files;
use crate::control::{Gateway, ServedPool, Snapshot};
use crate::error::Diagnostic;
use crate::observe::{Summary, TargetName};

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
        for ((_, status), count) in metrics.ledger.rows(|_| true).iter().flat_map(|(_, row)| &row.requests) {
            ended += *count as f64;
            failed += if status.is_server_error() { *count as f64 } else { 0.0 };
        }
        Self {
            script: pool.policy.text.clone(),
            ended,
            failed,
            first_token: buckets(&metrics.first_token),
            duration: buckets(&metrics.duration),
            queue_wait: buckets(&metrics.queue_wait),
            decisions: metrics.recent.list().iter().map(decision).collect(),
        }
    }
}

fn buckets(histogram: &Histogram) -> Buckets {
    let metric = histogram.metric();
    metric.get_histogram().get_bucket().iter().map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect()
}

fn decision(summary: &Summary) -> Value {
    let leg = |target: &TargetName| json!({"url": target.url, "rank": target.rank});
    json!({
        "id": String::from_utf8_lossy(&summary.id),
        "route": summary.route,
        "tenant": summary.tenant,
        "legs": Vec::from_iter(summary.prefill.iter().chain(&summary.target).map(leg)),
        "attempts": summary.attempts,
        "tokens": summary.estimated_tokens,
        "predicted_cached_tokens": summary.predicted_cached_tokens,
        "at": summary.started + summary.duration,
        "queued": summary.queued,
        "first_token": summary.first_token,
        "duration": summary.duration,
        "status": summary.status.as_u16(),
        "cause": summary.cause,
    })
}

/// Only a script is quoted, since a config's lines may hold keys.
fn excerpt(error: &Diagnostic) -> Option<Vec<(usize, String)>> {
    let (line, _) = error.position.filter(|_| error.file.ends_with(".rhai"))?;
    let text = Files::default().read(&error.file).ok()?;
    let near = (1_usize..).zip(text.lines()).filter(|(number, _)| number.abs_diff(line) <= CONTEXT);
    Some(near.map(|(number, text)| (number, text.into())).collect())
}
