//! What a replay measures.

use std::sync::atomic::Ordering;

use serde::Serialize;

use crate::clock::Seconds;
use crate::error::Diagnostic;
use crate::scheduler::Pool;

/// In simulated seconds, over the requests that were answered. With none, the times are NaN.
#[derive(Serialize)]
pub struct Figures {
    pub policy: String,
    pub rate: f64,
    pub requests: usize,
    /// Requests that were refused.
    pub errors: usize,
    pub script_errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_script_error: Option<Diagnostic>,
    pub ttft_mean: Seconds,
    pub ttft_p50: Seconds,
    pub ttft_p90: Seconds,
    pub ttft_p99: Seconds,
    pub total_mean: Seconds,
    pub hit_rate: f64,
}

#[derive(Default)]
pub(super) struct Tally {
    pub first_tokens: Vec<Seconds>,
    pub total_time: Seconds,
    pub cached_tokens: u64,
    pub prompt_tokens: u64,
}

impl Tally {
    pub fn figures(mut self, pool: &Pool, rate: f64, requests: usize) -> Figures {
        self.first_tokens.sort_by(f64::total_cmp);
        let (answered, errors) = (self.first_tokens.len() as f64, &pool.state.script_errors);
        let quantile = |q: f64| self.first_tokens.get((q * answered) as usize).copied().unwrap_or(f64::NAN);
        Figures {
            policy: pool.policy.name.clone(),
            rate,
            requests,
            errors: requests - self.first_tokens.len(),
            script_errors: errors.count.load(Ordering::Relaxed),
            last_script_error: errors.last.lock().clone(),
            ttft_mean: self.first_tokens.iter().sum::<f64>() / answered,
            ttft_p50: quantile(0.5),
            ttft_p90: quantile(0.9),
            ttft_p99: quantile(0.99),
            total_mean: self.total_time / answered,
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens.max(1) as f64,
        }
    }
}
