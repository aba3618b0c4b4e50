//! What a replay measures.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::workload::{Arrival, Workload};
use crate::clock::Seconds;
use crate::error::Diagnostic;
use crate::scheduler::ScriptErrors;

/// A first token that comes within this time is prompt.
const PROMPT: Seconds = 5.0;

/// In simulated seconds, over the requests that were answered. With none, the times are NaN.
#[derive(Serialize)]
pub struct Figures {
    pub policy: String,
    /// `None` for a fleet that flags describe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// An open loop's multiple of its trace's rate, or a closed loop's clients.
    pub rate: f64,
    pub requests: usize,
    /// Requests that were refused.
    pub errors: usize,
    pub script_errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_script_error: Option<Diagnostic>,
    /// Answers that ended while requests were still being made, for each second of that time.
    pub answers_per_s: f64,
    pub ttft_mean: Seconds,
    pub ttft_p50: Seconds,
    pub ttft_p90: Seconds,
    pub ttft_p95: Seconds,
    pub ttft_p99: Seconds,
    pub ttft_max: Seconds,
    /// The share of first tokens that came within 5 s.
    pub prompt_share: f64,
    pub total_mean: Seconds,
    pub hit_rate: f64,
    /// The prompt and output tokens of the answers in `answers_per_s`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tokens_by_tenant: BTreeMap<String, u64>,
    #[serde(skip)]
    pub latencies: Vec<Latency>,
}

impl Figures {
    /// The requests of the trace behind some runs, in which each pool's are together.
    pub fn requests_in(runs: &[Self]) -> usize {
        runs.chunk_by(|a, b| a.pool == b.pool).map(|runs| runs[0].requests).sum()
    }
}

/// How one request fared. One that was refused has waited for ever.
#[derive(Clone, Copy)]
pub struct Latency {
    pub arrived: Seconds,
    pub first_token: Seconds,
    /// The mean time for each later token, if there was one.
    pub per_token: Option<Seconds>,
}

/// The time that this share of `sorted` is within. NaN if there is none.
pub(super) fn quantile(sorted: &[Seconds], share: f64) -> Seconds {
    sorted.get((share * sorted.len() as f64) as usize).copied().unwrap_or(f64::NAN)
}

pub struct Answered<'a> {
    pub arrival: &'a Arrival,
    pub first_token: Seconds,
    pub cached: u32,
}

#[derive(Default)]
pub struct Tally {
    rate: f64,
    window: Range<Seconds>,
    errors: usize,
    in_window: usize,
    first_tokens: Vec<Seconds>,
    latencies: Vec<Latency>,
    total_time: Seconds,
    cached_tokens: u64,
    prompt_tokens: u64,
    tokens_by_tenant: BTreeMap<String, u64>,
}

impl Tally {
    pub fn new(workload: Workload) -> Self {
        let rate = match workload {
            Workload::Open { rate, .. } => rate,
            Workload::Closed { clients, .. } => clients as f64,
        };
        Self { rate, window: workload.window(), ..Self::default() }
    }

    pub fn count(&mut self, arrived: Seconds, ended: Seconds, answered: Option<Answered>) {
        let Some(Answered { arrival, first_token, cached }) = answered else {
            self.latencies.push(Latency { arrived, first_token: Seconds::INFINITY, per_token: None });
            return self.errors += 1;
        };
        if ended < self.window.start {
            return;
        }
        self.first_tokens.push(first_token - arrived);
        let per_token = (arrival.output > 1).then(|| (ended - first_token) / f64::from(arrival.output - 1));
        self.latencies.push(Latency { arrived, first_token: first_token - arrived, per_token });
        self.total_time += ended - arrived;
        self.cached_tokens += u64::from(cached);
        self.prompt_tokens += u64::from(arrival.prompt.tokens);
        if ended <= self.window.end {
            self.in_window += 1;
            if let Some(tenant) = &arrival.tenant {
                *self.tokens_by_tenant.entry(tenant.clone()).or_default() +=
                    u64::from(arrival.prompt.tokens + arrival.output);
            }
        }
    }

    pub fn figures(mut self, policy: &str, script_errors: &ScriptErrors) -> Figures {
        self.first_tokens.sort_by(f64::total_cmp);
        let answered = self.first_tokens.len() as f64;
        let quantile = |share| quantile(&self.first_tokens, share);
        Figures {
            policy: policy.into(),
            pool: None,
            rate: self.rate,
            requests: self.first_tokens.len() + self.errors,
            errors: self.errors,
            script_errors: script_errors.count.load(Ordering::Relaxed),
            last_script_error: script_errors.last.lock().clone(),
            answers_per_s: self.in_window as f64 / (self.window.end - self.window.start),
            ttft_mean: self.first_tokens.iter().sum::<f64>() / answered,
            ttft_p50: quantile(0.5),
            ttft_p90: quantile(0.9),
            ttft_p95: quantile(0.95),
            ttft_p99: quantile(0.99),
            ttft_max: self.first_tokens.last().copied().unwrap_or(f64::NAN),
            prompt_share: self.first_tokens.partition_point(|wait| *wait <= PROMPT) as f64 / answered,
            total_mean: self.total_time / answered,
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            tokens_by_tenant: self.tokens_by_tenant,
            latencies: self.latencies,
        }
    }
}
