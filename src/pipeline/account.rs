//! Fills in a request's summary as it goes, and hands it to `observe` at the end.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use pingora::http::RequestHeader;

use super::search::Search;
use crate::clock::{self, Seconds};
use crate::config::{Config, Connector, Rules};
use crate::control::{Gateway, ServedPool, Snapshot};
use crate::engine::plan::decode_overstates_hits;
use crate::error::excerpt;
use crate::fleet::{Fleet, Target};
use crate::observe::{Arrival, Attempt, Destinations, Held, Labels, PoolMetrics, Recorded, Summary, Trace, Usage};
use crate::request::{Kind, Request};
use crate::scheduler::{Placement, Pool};

static OPEN: AtomicUsize = AtomicUsize::new(0);

pub fn open_requests() -> usize {
    OPEN.load(Ordering::Relaxed)
}

/// How far the work on a request has got, which decides the tokens that it is counted for.
#[derive(Clone, Copy, Default)]
pub enum Progress {
    /// No worker has done anything that the request is counted for. The engines count none before a first token.
    #[default]
    None,
    /// A worker has had it since then, and will say nothing until the answer is whole.
    Unseen {
        since: Seconds,
        max_tokens: Option<f64>,
    },
    Answered {
        reported: Usage,
        uncounted_output: u64,
        is_whole: bool,
    },
}

impl Progress {
    pub fn has_output(self) -> bool {
        matches!(self, Self::Answered { reported, .. } if reported.output > Some(0))
    }
}

pub struct Account {
    pub summary: Summary,
    /// Health checks are not counted.
    pub is_counted: bool,
    /// The pool's. An open stream keeps no more of a snapshot alive than these.
    pub metrics: Option<Arc<PoolMetrics>>,
    pub fleet: Option<Arc<Fleet>>,
    pub rules: Option<Arc<Rules>>,
    pub kind: Kind,
    pub progress: Progress,
    /// The target that computed the prompt, whose cache hits the answer reports.
    prefilled_by: Option<Target>,
    /// Where prefill leaves the cache hit, if decode's figure for it is false.
    pub prefill_hit: Option<Arc<OnceLock<u64>>>,
    connector: Connector,
    recorded: Option<Box<Recorded>>,
}

impl Account {
    pub fn open() -> Self {
        OPEN.fetch_add(1, Ordering::Relaxed);
        let summary = Summary { route: "other", started: clock::now(), ..Summary::default() };
        Self {
            summary,
            is_counted: true,
            metrics: None,
            fleet: None,
            rules: None,
            kind: Kind::Utility,
            progress: Progress::None,
            prefilled_by: None,
            prefill_hit: None,
            connector: Connector::default(),
            recorded: None,
        }
    }

    /// Notes what the access log and spans need, and edits `head` so that the worker's spans hang from ours.
    pub fn arrived(&mut self, head: &mut RequestHeader, client: Option<IpAddr>, destinations: &Destinations) {
        let known = ["POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"];
        let method = known.into_iter().find(|name| head.method == *name).unwrap_or("_OTHER");
        let trace = Trace::join(head, destinations.sample());
        self.summary.arrival = Some(Box::new(Arrival { time: SystemTime::now(), trace, client, method, policy: None }));
    }

    /// Notes the prompt for the recorded trace. This settles its hashes, so it must come after the tokenizer.
    pub fn record_prompt(&mut self, request: &Request, pool: &Pool, config: &Config) {
        if let Some(arrival) = &self.summary.arrival
            && request.route.kind != Kind::Utility
        {
            self.recorded = Some(Box::new(Recorded::of(request, arrival.time, pool, config)));
        }
    }

    pub fn name_model(&mut self, snapshot: &Snapshot, name: Option<&str>) {
        let Some(name) = name else { return };
        let listed = snapshot.public(name).map(|public| &public.name).or_else(|| snapshot.listed_name(name));
        self.summary.is_model_listed = listed.is_some();
        // An adapter that is named after its base model is counted with it.
        self.summary.model = Some(listed.cloned().unwrap_or_else(|| excerpt(name).into()));
    }

    pub fn fell_back(&mut self, cause: &'static str, model: &Arc<str>) {
        if let Some(metrics) = &self.metrics {
            metrics.ledger.enter_fallback(Labels::of(&self.summary), cause);
        }
        self.summary.fallback = Some(cause);
        self.summary.worker_model = Some(model.clone());
    }

    /// Puts the usage in the summary, with an estimate for whatever the workers have not reported.
    pub fn count_usage(&mut self) {
        let Some(ledger) = self.metrics.as_ref().map(|metrics| &metrics.ledger) else { return };
        let (reported, uncounted_output, is_whole) = match std::mem::take(&mut self.progress) {
            _ if self.kind == Kind::Utility => return,
            Progress::None => return,
            Progress::Unseen { since, max_tokens } => {
                let output = ledger.estimate_output(clock::now() - since);
                (Usage::default(), max_tokens.map_or(output, |limit| output.min(limit as u64)), false)
            }
            Progress::Answered { reported, uncounted_output, is_whole } => (reported, uncounted_output, is_whole),
        };
        let summary = &mut self.summary;
        summary.usage = reported;
        let has_output = self.kind != Kind::Pooling;
        if is_whole && reported.prompt.is_some() && (reported.output.is_some() || !has_output) {
            return;
        }
        summary.is_usage_estimated = true;
        summary.usage.prompt.get_or_insert_with(|| ledger.estimate_prompt(summary.estimated_tokens));
        summary.usage.output = has_output.then(|| reported.output.unwrap_or(0) + uncounted_output);
    }

    pub fn routed(&mut self, ServedPool { pool, metrics, rules, .. }: &ServedPool) {
        self.connector = pool.connector;
        if self.metrics.as_ref().is_some_and(|known| Arc::ptr_eq(known, metrics)) {
            return;
        }
        self.summary.pool = Some(pool.name.clone());
        self.metrics = Some(metrics.clone());
        self.rules = Some(rules.clone());
        self.fleet = Some(pool.state.fleet.clone());
    }

    /// Notes which policy the request has come under, and what that has held it for.
    pub fn searched(&mut self, search: &mut Search) {
        let side = search.routing.side;
        self.summary.side = side;
        if let Some(arrival) = &mut self.summary.arrival {
            arrival.policy = Some(search.served.pool.policy.for_side(side).name.as_str().into());
        }
        if let Some(reason) = search.hold_log.take().and_then(|log| log.close(clock::now())) {
            let awaited = reason.awaited.as_ref().map(Into::into);
            self.summary.held =
                Some(Held { cause: reason.cause.name(), awaited, queue_length: reason.queue_length }.into());
        }
    }

    /// Notes that the last attempt has failed, at `target` if it is known which leg did.
    pub fn failed(&mut self, target: Option<&Target>, error: String) {
        let summary = &mut self.summary;
        if let Some(target) = target.map(Into::into).or_else(|| summary.target.clone()) {
            let ended = clock::now() - summary.started;
            summary.failed_attempts.push(Attempt { target, sent: summary.sent, ended, error });
        }
    }

    pub fn placed(&mut self, Placement { prefill, main }: &Placement, pool: &Pool) {
        let first = prefill.as_ref().unwrap_or(main);
        let now = clock::now();
        self.summary.sent = now - self.summary.started;
        self.summary.load = first.survey(&pool.targets, now);
        self.summary.attempts += 1;
        self.summary.target = Some(main.target().into());
        self.summary.prefill = prefill.as_ref().map(|lease| lease.target().into());
        self.summary.estimated_tokens = first.claim.tokens;
        self.summary.predicted_cached_tokens = first.claim.cached;
        self.prefilled_by = Some(first.target().clone());
        let is_overstated = prefill.is_some() && decode_overstates_hits(first.target().worker.engine, self.connector);
        self.prefill_hit = is_overstated.then(Arc::default);
    }

    pub fn close(&mut self, id: &[u8], gateway: &Gateway) {
        if !std::mem::take(&mut self.is_counted) {
            return;
        }
        let mut summary = std::mem::take(&mut self.summary);
        summary.id = id.into();
        summary.duration = clock::now() - summary.started;
        if let Some(hit) = &self.prefill_hit {
            summary.usage.cached = summary.usage.prompt.and(hit.get().copied());
        } else if let (Some(fleet), Some(target)) = (&self.fleet, &self.prefilled_by)
            && let Usage { prompt: Some(prompt), cached: Some(cached), .. } = summary.usage
        {
            fleet.count_hits(target, prompt, cached);
        }
        if summary.arrival.is_some()
            && let Some(destinations) = &gateway.snapshot.load().settings.destinations
        {
            gateway.telemetry.report(destinations, &summary, self.recorded.take());
        }
        self.metrics.as_ref().unwrap_or(&gateway.unrouted).count(summary);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}
