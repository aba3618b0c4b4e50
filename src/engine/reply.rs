//! What each engine's replies say beyond their status.

use super::sglang;
use crate::config::Engine;
use crate::error::Refusal;

/// The failure that a prefill reply with a good status reports in its body, if any.
pub fn prefill_failure(engine: Engine, reply: &[u8]) -> Option<Refusal> {
    match engine {
        Engine::Sglang | Engine::Openai => sglang::reply::failure_within(reply),
        Engine::Vllm => None,
    }
}
