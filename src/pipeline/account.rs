//! What became of a request, and where that is counted.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{HeaderMap, HeaderValue, StatusCode};

use super::Usage;
use super::headers::REQUEST_ID;
use super::report::Arrival;
use crate::clock::{self, Seconds};
use crate::control::{Gateway, ServedPool};
use crate::fleet::{Fleet, Target};
use crate::observe::Ended;
use crate::observe::PoolMetrics;
use crate::policy::Policy;
use crate::scheduler::Placement;

static OPEN: AtomicUsize = AtomicUsize::new(0);

pub fn open_requests() -> usize {
    OPEN.load(Ordering::Relaxed)
}

/// Holds no prompt and no key.
pub struct Record {
    pub id: HeaderValue,
    /// One of a closed set. `None` for health checks, which are not counted.
    pub route: Option<&'static str>,
    pub tenant: Option<Arc<str>>,
    pub pool: Option<PoolRecord>,
    /// The last attempt's.
    pub target: Option<Target>,
    pub prefill: Option<Target>,
    pub attempts: u32,
    /// Prompt tokens by our estimate, and those expected to be cached.
    pub predicted: (u32, Option<u32>),
    pub usage: Usage,
    pub started: Seconds,
    /// How long it was in the queue.
    pub queued: Seconds,
    /// When a stream's first token came.
    pub first_token: Option<Seconds>,
    /// The pieces in which its tokens came.
    pub pieces: u32,
    /// 499 if the client left; 502 or 504 if an answer was cut, whatever its head said.
    pub status: StatusCode,
    /// Why the gateway refused or cut it.
    pub cause: Option<&'static str>,
    pub(super) arrival: Option<Box<Arrival>>,
}

/// No more of a snapshot than this is kept alive by an open stream.
pub struct PoolRecord {
    pub name: Arc<str>,
    pub policy: Arc<Policy>,
    pub metrics: Arc<PoolMetrics>,
    fleet: Arc<Fleet>,
}

impl Record {
    pub(super) fn new() -> Self {
        OPEN.fetch_add(1, Ordering::Relaxed);
        let random = fastrand::u128(..);
        let id: [u8; 32] = std::array::from_fn(|digit| b"0123456789abcdef"[(random >> (4 * digit)) as usize & 0xf]);
        Self {
            id: HeaderValue::from_bytes(&id).expect("hex digits"),
            route: Some("other"),
            tenant: None,
            pool: None,
            target: None,
            prefill: None,
            attempts: 0,
            predicted: (0, None),
            usage: Usage::default(),
            started: clock::now(),
            queued: 0.0,
            first_token: None,
            pieces: 0,
            status: StatusCode::OK,
            cause: None,
            arrival: None,
        }
    }

    /// Goes by the client's own id, if it sent a sensible one.
    pub(super) fn adopt_id(&mut self, headers: &HeaderMap) {
        let is_sensible =
            |id: &&HeaderValue| (1..=128).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic);
        headers.get(REQUEST_ID).filter(is_sensible).inspect(|id| self.id = (*id).clone());
    }

    pub(super) fn routed(&mut self, ServedPool { pool, metrics, .. }: &ServedPool) {
        let (name, policy, fleet) = (pool.name.clone(), pool.policy.clone(), pool.state.fleet.clone());
        self.pool = Some(PoolRecord { name, policy, metrics: metrics.clone(), fleet });
    }

    pub(super) fn placed(&mut self, Placement { prefill, main }: &Placement) {
        self.attempts += 1;
        self.target = Some(main.target().clone());
        self.prefill = prefill.as_ref().map(|lease| lease.target().clone());
        let claim = &prefill.as_ref().unwrap_or(main).claim;
        self.predicted = (claim.tokens, claim.cached);
    }

    pub(super) fn account(&mut self, gateway: &Gateway) {
        let Some(route) = self.route else { return };
        self.arrival.take().into_iter().for_each(|arrival| arrival.report(self, route, gateway));
        let metrics = self.pool.as_ref().map_or(&gateway.unrouted, |pool| &pool.metrics);
        metrics.requests.with_label_values(&[route, self.status.as_str()]).inc();
        self.cause.inspect(|cause| metrics.errors.with_label_values(&[cause]).inc());
        let Some(pool) = &self.pool else { return };
        let ended = self.ended(route, clock::now());
        metrics.queue_wait.observe(self.queued);
        metrics.duration.observe(ended.duration);
        metrics.recent.push(ended);
        let Usage { prompt, cached, output } = self.usage;
        // Decode reports the hits that prefill had.
        if let (Some(target), Some(prompt), Some(cached)) =
            (self.prefill.as_ref().or(self.target.as_ref()), prompt, cached)
        {
            pool.fleet.count_hits(target, prompt, cached);
        }
        for (counter, count) in [
            (&metrics.retries, Some(self.attempts.saturating_sub(1).into())),
            (&metrics.prompt_tokens, prompt),
            (&metrics.cached_tokens, cached),
            (&metrics.output_tokens, output),
        ] {
            count.filter(|count| *count > 0).inspect(|count| counter.inc_by(*count));
        }
    }

    fn ended(&self, route: &'static str, now: Seconds) -> Ended {
        Ended {
            id: self.id.as_bytes().into(),
            route,
            tenant: self.tenant.clone(),
            target: self.target.as_ref().map(|target| target.id),
            prefill: self.prefill.as_ref().map(|target| target.id),
            attempts: self.attempts,
            tokens: self.predicted.0,
            predicted_cached_tokens: self.predicted.1,
            at: now,
            queued: self.queued,
            first_token: self.first_token.map(|at| at - self.started),
            duration: now - self.started,
            status: self.status,
            cause: self.cause,
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}
