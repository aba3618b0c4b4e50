//! What became of one request. It holds no prompt and no key, and keeps no headers or removed worker alive.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use http::StatusCode;
use smallvec::SmallVec;

use super::trace::Trace;
use crate::clock::Seconds;
use crate::fleet::{Survey, Target};
use crate::policy::Side;

/// A summary takes no allocation to make, unless it has an `arrival`, or its request was held or retried.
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
    /// Which policy placed it, in a pool that has a candidate.
    pub side: Option<Side>,
    /// The targets of the last attempt.
    pub target: Option<TargetName>,
    pub prefill: Option<TargetName>,
    /// How long after the start that attempt was sent, and the load that its first leg met.
    pub sent: Seconds,
    pub load: Survey,
    pub attempts: u32,
    pub failed_attempts: Vec<Attempt>,
    /// The times that its stream went on at another worker.
    pub resumes: u32,
    /// The prompt's tokens by our estimate, and those of them that we expected to be cached.
    pub estimated_tokens: u32,
    pub predicted_cached_tokens: Option<u32>,
    pub usage: Usage,
    /// Whether the answer was not whole, or the worker did not report all of its usage.
    pub is_usage_estimated: bool,
    pub started: Seconds,
    pub request_bytes: usize,
    /// How long its body took to arrive and be prepared.
    pub upload: Seconds,
    /// How long it was in the queue.
    pub queued: Seconds,
    pub held: Option<Box<Held>>,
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
    pub policy: Option<Arc<str>>,
}

/// What a request was held for.
#[derive(Clone)]
pub struct Held {
    pub cause: &'static str,
    pub awaited: Option<TargetName>,
    pub queue_length: usize,
}

/// An attempt that failed. Its times are from the request's start.
#[derive(Clone)]
pub struct Attempt {
    pub target: TargetName,
    pub sent: Seconds,
    pub ended: Seconds,
    /// In the gateway's words, since a worker's may quote the prompt.
    pub error: String,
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
    /// How long the client waited for anything of the answer.
    pub fn wait(&self) -> Seconds {
        self.first_token.unwrap_or(self.duration)
    }

    pub fn trace(&self) -> Option<Trace> {
        self.arrival.as_ref()?.trace
    }
}
