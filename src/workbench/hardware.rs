//! What a simulated worker is like, as flags state it.

use super::profile::Profile;
use crate::clock::Seconds;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Hardware {
    /// Tokens that each rank's KV cache holds, for running requests and cached prefixes together.
    #[arg(long, value_name = "N", default_value_t = Self::USUAL.kv_tokens, value_parser = clap::value_parser!(u64).range(1..))]
    pub kv_tokens: u64,
    /// Prompt tokens that each rank prefills in a second.
    #[arg(long, value_name = "N", default_value_t = Self::USUAL.prefill_per_s, value_parser = clap::value_parser!(u32).range(1..))]
    pub prefill_per_s: u32,
    /// What a step costs however little is in it.
    #[arg(long, value_name = "MS", default_value_t = Self::USUAL.step_ms, value_parser = clap::value_parser!(u32).range(1..))]
    pub step_ms: u32,
    /// The most prompt tokens in one step.
    #[arg(long, value_name = "N", default_value_t = Self::USUAL.step_tokens, value_parser = clap::value_parser!(u32).range(1..))]
    pub step_tokens: u32,
    /// The most requests that a rank runs at once [default: no limit].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_running: Option<u32>,
    /// From the gateway to a worker and back.
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub round_trip_ms: u32,
    /// A delay before a request joins its rank's queue, as for a download or a grammar. It uses no GPU.
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub lag_ms: u32,
    /// How long a stream's first token is kept back, as by a tool parser.
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub withheld_ms: u32,
    /// The share of requests that meet those two delays.
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u8).range(..=100))]
    pub delayed_percent: u8,
    /// How many times as long each step takes.
    #[arg(skip = 1.0)]
    pub slowdown: f64,
}

/// The times for which one request uses no GPU.
#[derive(Clone, Copy)]
pub struct Delays {
    /// From its sending to its rank's queue.
    pub inbound: Seconds,
    /// From its first token to the gateway, and from its last.
    pub first_token: Seconds,
    pub last_token: Seconds,
}

impl Hardware {
    pub const USUAL: Self = Self {
        kv_tokens: 1_500_000,
        prefill_per_s: 12_000,
        step_ms: 12,
        step_tokens: 4096,
        max_running: None,
        round_trip_ms: 0,
        lag_ms: 0,
        withheld_ms: 0,
        delayed_percent: 100,
        slowdown: 1.0,
    };

    pub(super) fn profile(&self) -> Profile {
        Profile {
            kv_tokens: self.kv_tokens,
            cache_tokens: self.kv_tokens,
            prefill_rate: f64::from(self.prefill_per_s) / self.slowdown,
            prefill_doubles_at: f64::INFINITY,
            step: f64::from(self.step_ms) / 1e3 * self.slowdown,
            step_doubles_at_requests: 120.0,
            step_doubles_at_context: 400_000.0,
            step_tokens: self.step_tokens,
            max_running: self.max_running,
            delay: 0.0,
        }
    }

    /// `draw` is any number that differs from request to request.
    pub fn delays(&self, draw: u64) -> Delays {
        let is_delayed = crate::request::mix(draw) % 100 < self.delayed_percent.into();
        let extra = |ms: u32| if is_delayed { f64::from(ms) / 1e3 } else { 0.0 };
        let one_way = f64::from(self.round_trip_ms) / 2e3;
        Delays {
            inbound: one_way + extra(self.lag_ms),
            first_token: one_way + extra(self.withheld_ms),
            last_token: one_way,
        }
    }
}
