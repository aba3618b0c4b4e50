//! How fast one rank of a simulated engine is, and how much it holds.

use crate::clock::Seconds;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The room for running requests.
    pub kv_tokens: u64,
    /// The room for those and cached prefixes together. A host cache makes it more, and other clients make it less.
    pub cache_tokens: u64,
    /// Prompt tokens a second, at the start of a prompt.
    pub prefill_rate: f64,
    /// Each token attends to those before it, so one that lies this far into its prompt costs twice as much.
    pub prefill_doubles_at: f64,
    /// A step reads the weights once, which takes this long.
    pub step: Seconds,
    /// A step takes as long again for this many decoding requests, or for this many tokens of their contexts.
    pub step_doubles_at_requests: f64,
    pub step_doubles_at_context: f64,
    /// The most prompt tokens in one step.
    pub step_tokens: u32,
    pub max_running: Option<u32>,
    /// The time that each request takes to reach the queue.
    pub delay: Seconds,
}

impl Profile {
    /// The time to prefill `tokens` that follow `before` others.
    pub fn prefill_time(&self, before: u32, tokens: u32) -> Seconds {
        let middle = f64::from(before) + f64::from(tokens) / 2.0;
        f64::from(tokens) / self.prefill_rate * (1.0 + middle / self.prefill_doubles_at)
    }

    /// The time of a step, apart from its prefill.
    pub fn step_time(&self, requests: f64, context: f64) -> Seconds {
        self.step * (1.0 + (requests / self.step_doubles_at_requests + context / self.step_doubles_at_context))
    }

    /// The time of an ordinary chat on an idle rank, by which workers are told apart as fast and slow.
    pub fn chat_time(&self) -> Seconds {
        self.prefill_time(0, 4000) + 100.0 * self.step_time(1.0, 4000.0)
    }
}
