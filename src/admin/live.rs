//! The body of `/live`: the status, and what else the page shows. Its shape is the page's own, and may change.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::drain::Drain;
use super::history::{History, Point, Sample};
use super::reading::Trend;
use super::status::Status;
use super::trouble::Trouble;
use crate::config::Files;
use crate::control::{Gateway, ServedPool, Snapshot};
use crate::error::Diagnostic;
use crate::observe::{SideFigures, Summary, TargetName};

/// The lines shown on each side of a mistake.
const CONTEXT: usize = 2;

#[derive(Serialize)]
pub struct Live {
    status: Status,
    troubles: Vec<Trouble>,
    drains: Vec<Drain>,
    past: Vec<Point>,
    present: Point,
    /// By pool.
    activity: BTreeMap<String, Activity>,
    /// The numbered lines around the reload error.
    excerpt: Vec<(usize, String)>,
}

#[derive(Serialize)]
struct Activity {
    script: String,
    /// One for each of the pool's targets, in their order.
    trends: Vec<Trend>,
    /// The streams that have gone on at another worker since the start.
    resumes: u64,
    latest: Vec<Value>,
    slowest: Vec<Value>,
    /// The policy's figures and its candidate's, if it has one.
    sides: Option<[SideFigures; 2]>,
}

impl Live {
    pub fn of(gateway: &Gateway, snapshot: &Snapshot, history: &History) -> Self {
        let past = history.points();
        let sample = Sample::take(gateway, snapshot);
        let status = history.status(gateway, snapshot, &sample);
        let activity = |ServedPool { pool, metrics, .. }: &ServedPool| Activity {
            script: pool.policy.text.clone(),
            trends: history.trends(&sample, &pool.name),
            resumes: metrics.resumes.get(),
            latest: metrics.recent.list().iter().map(request).collect(),
            slowest: metrics.recent.slowest().iter().map(request).collect(),
            sides: metrics.sides(),
        };
        Self {
            troubles: Trouble::all(&status),
            drains: Drain::all(&status),
            past,
            present: history.point(&sample),
            activity: snapshot.pools.iter().map(|served| (served.pool.name.to_string(), activity(served))).collect(),
            excerpt: status.reloads.error.as_ref().and_then(excerpt).unwrap_or_default(),
            status,
        }
    }
}

fn request(summary: &Summary) -> Value {
    let leg = |target: &TargetName| json!({"url": target.url, "rank": target.rank});
    json!({
        "id": String::from_utf8_lossy(&summary.id),
        "route": summary.route,
        "tenant": summary.tenant,
        "legs": Vec::from_iter(summary.prefill.iter().chain(&summary.target).map(leg)),
        "attempts": summary.attempts,
        "resumes": summary.resumes,
        "fallback": summary.fallback,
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
