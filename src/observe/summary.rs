//! What became of one request. It holds no prompt and no key, and keeps no headers or removed worker alive.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use http::StatusCode;
use serde::ser::{Serialize, SerializeMap, Serializer};
use smallvec::SmallVec;

use super::trace::Trace;
use crate::clock::Seconds;
use crate::fleet::Target;

/// A summary takes no allocation to make, unless it has an `arrival`.
#[derive(Clone, Default)]
pub struct Summary {
    /// There is room for a UUID.
    pub id: SmallVec<[u8; 36]>,
    /// One of a closed set.
    pub route: &'static str,
    pub tenant: Option<Arc<str>>,
    /// What `on_request` has tagged it with.
    pub tag: Option<Arc<str>>,
    /// The model that the client asked for, or that `on_request` chose.
    pub model: Option<Arc<str>>,
    /// Whether that is a public name or one that a pool has, rather than any text of the client's.
    pub is_model_listed: bool,
    /// The name that the last worker was asked for, under a public name.
    pub worker_model: Option<Arc<str>>,
    /// Why it last went on to a fallback.
    pub fallback: Option<&'static str>,
    pub pool: Option<Arc<str>>,
    /// The targets of the last attempt.
    pub target: Option<TargetName>,
    pub prefill: Option<TargetName>,
    pub attempts: u32,
    /// The times that its stream went on at another worker.
    pub resumes: u32,
    /// The prompt's tokens by our estimate, and those of them that we expected to be cached.
    pub estimated_tokens: u32,
    pub predicted_cached_tokens: Option<u32>,
    pub usage: Usage,
    /// Whether the answer was not whole, or the worker did not report all of its usage.
    pub is_usage_estimated: bool,
    pub started: Seconds,
    /// How long it was in the queue.
    pub queued: Seconds,
    /// How long after the start a stream's first token came.
    pub first_token: Option<Seconds>,
    pub duration: Seconds,
    /// The chunks in which a stream's tokens came.
    pub chunks: u32,
    /// 499 if the client left; 502 or 504 if an answer was cut, whatever its head said.
    pub status: StatusCode,
    /// Why the gateway refused or cut it.
    pub cause: Option<&'static str>,
    pub arrival: Option<Box<Arrival>>,
}

/// The part of a summary that only the access log and spans need, and that is noted only for them.
#[derive(Clone)]
pub struct Arrival {
    pub time: SystemTime,
    pub trace: Option<Trace>,
    pub client: Option<IpAddr>,
    pub method: &'static str,
    /// The policy of the pool that the request came to.
    pub policy: Option<String>,
}

#[derive(Clone)]
pub struct TargetName {
    pub url: Arc<str>,
    pub rank: i64,
}

/// Token counts, as far as they are known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: Option<u64>,
    pub cached: Option<u64>,
    pub output: Option<u64>,
}

impl From<&Target> for TargetName {
    fn from(target: &Target) -> Self {
        Self { url: target.worker.endpoint.name.clone(), rank: target.rank() }
    }
}

impl Summary {
    pub fn trace(&self) -> Option<Trace> {
        self.arrival.as_ref()?.trace
    }
}

/// A summary serialises as its line in the access log.
impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ms = |seconds: Seconds| (seconds * 1e6).round() / 1e3;
        let arrival = self.arrival.as_deref();
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("time", &arrival.map(|it| humantime::format_rfc3339_millis(it.time).to_string()))?;
        line.serialize_entry("request_id", &String::from_utf8_lossy(&self.id))?;
        line.serialize_entry("trace_id", &self.trace())?;
        line.serialize_entry("client", &arrival.and_then(|it| it.client))?;
        line.serialize_entry("tenant", &self.tenant)?;
        line.serialize_entry("tag", &self.tag)?;
        line.serialize_entry("method", &arrival.map(|it| it.method))?;
        line.serialize_entry("route", self.route)?;
        line.serialize_entry("status", &self.status.as_u16())?;
        line.serialize_entry("cause", &self.cause)?;
        line.serialize_entry("model", &self.model)?;
        line.serialize_entry("worker_model", &self.worker_model)?;
        line.serialize_entry("fallback", &self.fallback)?;
        line.serialize_entry("pool", &self.pool)?;
        line.serialize_entry("policy", &arrival.and_then(|it| it.policy.as_ref()))?;
        line.serialize_entry("worker", &self.target.as_ref().map(|it| &it.url))?;
        line.serialize_entry("rank", &self.target.as_ref().map(|it| it.rank))?;
        line.serialize_entry("prefill_worker", &self.prefill.as_ref().map(|it| &it.url))?;
        line.serialize_entry("prefill_rank", &self.prefill.as_ref().map(|it| it.rank))?;
        line.serialize_entry("attempts", &self.attempts)?;
        line.serialize_entry("resumes", &self.resumes)?;
        line.serialize_entry("queue_ms", &ms(self.queued))?;
        line.serialize_entry("first_token_ms", &self.first_token.map(ms))?;
        line.serialize_entry("duration_ms", &ms(self.duration))?;
        line.serialize_entry("prompt_tokens", &self.usage.prompt)?;
        line.serialize_entry("cached_tokens", &self.usage.cached)?;
        line.serialize_entry("predicted_cached_tokens", &self.predicted_cached_tokens)?;
        line.serialize_entry("output_tokens", &self.usage.output)?;
        line.serialize_entry("usage_estimated", &self.usage.prompt.map(|_| self.is_usage_estimated))?;
        line.end()
    }
}
