//! A request's line in the access log. Spans and stories are made of the same facts.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize, Serializer};

use super::summary::{Attempt, Held, Summary, TargetName};
use crate::clock::{self, Seconds};
use crate::fleet::Survey;

/// A field is absent from the lines of releases that did not have it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub time: String,
    pub request_id: String,
    pub trace_id: Option<String>,
    pub client: Option<IpAddr>,
    pub tenant: Option<Arc<str>>,
    pub tag: Option<Arc<str>>,
    pub method: Option<String>,
    pub route: String,
    pub status: u16,
    pub cause: Option<String>,
    pub model: Option<Arc<str>>,
    pub worker_model: Option<Arc<str>>,
    pub fallback: Option<String>,
    pub pool: Option<Arc<str>>,
    pub policy: Option<Arc<str>>,
    pub side: Option<String>,
    pub worker: Option<Arc<str>>,
    pub rank: Option<i64>,
    pub prefill_worker: Option<Arc<str>>,
    pub prefill_rank: Option<i64>,
    pub attempts: u32,
    pub resumes: u32,
    pub request_bytes: usize,
    pub upload_ms: f64,
    pub queue_ms: f64,
    pub hold: Option<HoldFacts>,
    pub failed_attempts: Vec<AttemptFacts>,
    pub sent_ms: Option<f64>,
    pub load: Option<Survey>,
    pub first_token_ms: Option<f64>,
    pub duration_ms: f64,
    pub estimated_tokens: Option<u32>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub predicted_cached_tokens: Option<u32>,
    pub output_tokens: Option<u64>,
    pub usage_estimated: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct HoldFacts {
    pub cause: String,
    pub worker: Option<Arc<str>>,
    pub rank: Option<i64>,
    pub queue_length: usize,
}

#[derive(Serialize, Deserialize)]
pub struct AttemptFacts {
    pub worker: Arc<str>,
    pub rank: i64,
    pub sent_ms: f64,
    pub ended_ms: f64,
    pub error: String,
}

impl From<&Summary> for Line {
    fn from(summary: &Summary) -> Self {
        let arrival = summary.arrival.as_deref();
        let url = |target: &Option<TargetName>| target.as_ref().map(|it| it.url.clone());
        let rank = |target: &Option<TargetName>| target.as_ref().map(|it| it.rank);
        let age = || Duration::from_secs_f64((clock::now() - summary.started).max(0.0));
        let time = arrival.map_or_else(|| SystemTime::now() - age(), |arrival| arrival.time);
        let hold = |held: &Held| HoldFacts {
            cause: held.cause.into(),
            worker: url(&held.awaited),
            rank: rank(&held.awaited),
            queue_length: held.queue_length,
        };
        let attempt = |attempt: &Attempt| AttemptFacts {
            worker: attempt.target.url.clone(),
            rank: attempt.target.rank,
            sent_ms: milliseconds(attempt.sent),
            ended_ms: milliseconds(attempt.ended),
            error: attempt.error.clone(),
        };
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            request_id: String::from_utf8_lossy(&summary.id).into(),
            trace_id: summary.trace().map(|trace| trace.to_string()),
            client: arrival.and_then(|it| it.client),
            tenant: summary.tenant.clone(),
            tag: summary.tag.clone(),
            method: arrival.map(|it| it.method.into()),
            route: summary.route.into(),
            status: summary.status.as_u16(),
            cause: summary.cause.map(Into::into),
            model: summary.model.clone(),
            worker_model: summary.worker_model.clone(),
            fallback: summary.fallback.map(Into::into),
            pool: summary.pool.clone(),
            policy: arrival.and_then(|it| it.policy.clone()),
            side: summary.side.map(|side| side.name().into()),
            worker: url(&summary.target),
            rank: rank(&summary.target),
            prefill_worker: url(&summary.prefill),
            prefill_rank: rank(&summary.prefill),
            attempts: summary.attempts,
            resumes: summary.resumes,
            request_bytes: summary.request_bytes,
            upload_ms: milliseconds(summary.upload),
            queue_ms: milliseconds(summary.queued),
            hold: summary.held.as_deref().map(hold),
            failed_attempts: summary.failed_attempts.iter().map(attempt).collect(),
            sent_ms: summary.target.as_ref().map(|_| milliseconds(summary.sent)),
            load: summary.target.as_ref().map(|_| summary.load),
            first_token_ms: summary.first_token.map(milliseconds),
            duration_ms: milliseconds(summary.duration),
            estimated_tokens: summary.target.as_ref().map(|_| summary.estimated_tokens),
            prompt_tokens: summary.usage.prompt,
            cached_tokens: summary.usage.cached,
            predicted_cached_tokens: summary.predicted_cached_tokens,
            output_tokens: summary.usage.output,
            usage_estimated: summary.usage.prompt.map(|_| summary.is_usage_estimated),
        }
    }
}

/// A summary serialises as its line, which is made only on the thread that writes it.
impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Line::from(self).serialize(serializer)
    }
}

fn milliseconds(seconds: Seconds) -> f64 {
    (seconds * 1e6).round() / 1e3
}
