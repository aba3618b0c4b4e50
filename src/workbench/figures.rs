//! What a replay measures.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::workload::{Arrival, Workload};
use crate::clock::Seconds;
use crate::error::Diagnostic;
use crate::scheduler::Pool;

/// A first token that comes within this time is prompt.
const PROMPT: Seconds = 5.0;

/// In simulated seconds, over the requests that were answered. With none, the times are NaN.
#[derive(Serialize)]
pub struct Figures {
    pub policy: String,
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
    pub ttft_p99: Seconds,
    pub ttft_max: Seconds,
    /// The share of first tokens that came within 5 s.
    pub prompt_share: f64,
    pub total_mean: Seconds,
    pub hit_rate: f64,
    /// The prompt and output tokens of the answers in `answers_per_s`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tokens_by_tenant: BTreeMap<String, u64>,
}

pub(super) struct Answered<'a> {
    pub arrival: &'a Arrival,
    pub first_token: Seconds,
    pub cached: u32,
}

#[derive(Default)]
pub(super) struct Tally {
    rate: f64,
    window: Range<Seconds>,
    errors: usize,
    in_window: usize,
    first_tokens: Vec<Seconds>,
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
        let Some(Answered { arrival, first_token, cached }) = answered else { return self.errors += 1 };
        if ended < self.window.start {
            return;
        }
        self.first_tokens.push(first_token - arrived);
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

    pub fn figures(mut self, pool: &Pool) -> Figures {
        self.first_tokens.sort_by(f64::total_cmp);
        let answered = self.first_tokens.len() as f64;
        let script_errors = &pool.state.script_errors;
        let quantile = |q: f64| self.first_tokens.get((q * answered) as usize).copied().unwrap_or(f64::NAN);
        Figures {
            policy: pool.policy.name.clone(),
            rate: self.rate,
            requests: self.first_tokens.len() + self.errors,
            errors: self.errors,
            script_errors: script_errors.count.load(Ordering::Relaxed),
            last_script_error: script_errors.last.lock().clone(),
            answers_per_s: self.in_window as f64 / (self.window.end - self.window.start),
            ttft_mean: self.first_tokens.iter().sum::<f64>() / answered,
            ttft_p50: quantile(0.5),
            ttft_p90: quantile(0.9),
            ttft_p99: quantile(0.99),
            ttft_max: self.first_tokens.last().copied().unwrap_or(f64::NAN),
            prompt_share: self.first_tokens.partition_point(|wait| *wait <= PROMPT) as f64 / answered,
            total_mean: self.total_time / answered,
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
            tokens_by_tenant: self.tokens_by_tenant,
        }
    }
}
