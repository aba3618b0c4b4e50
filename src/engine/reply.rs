//! What each engine's replies say beyond their status.

use bytes::Bytes;
use memchr::memmem;

use super::{openai, sglang, vllm};
use crate::config::Engine;
use crate::error::Refusal;

/// The failure that a prefill reply with a good status reports in its body, if any.
pub fn prefill_failure(engine: Engine, reply: &[u8]) -> Option<Refusal> {
    match engine {
        Engine::Sglang => sglang::reply::failure_within(reply),
        Engine::Vllm | Engine::Openai => None,
    }
}

/// The start of a stream with the code 400 added, if it reports a client's mistake with no code.
pub fn code_mistake(engine: Engine, stream: &[u8]) -> Option<Bytes> {
    match engine {
        Engine::Sglang => sglang::reply::code_mistake(stream),
        Engine::Vllm | Engine::Openai => None,
    }
}

/// Whether an error's text says that the request does not fit the worker's context.
pub fn says_too_long(engine: Engine, error: &[u8]) -> bool {
    let phrases = match engine {
        Engine::Sglang => sglang::reply::TOO_LONG,
        Engine::Vllm => vllm::reply::TOO_LONG,
        Engine::Openai => openai::reply::TOO_LONG,
    };
    phrases.iter().any(|phrase| memmem::find(error, phrase.as_bytes()).is_some())
}

/// Whether a server error's text says that someone asked for the request to be aborted.
pub fn says_aborted(engine: Engine, error: &[u8]) -> bool {
    match engine {
        Engine::Sglang => memmem::find(error, sglang::reply::ABORTED_TRANSFER.as_bytes()).is_some(),
        Engine::Vllm | Engine::Openai => false,
    }
}

/// A route that answers at once, without generating, and that fails once the engine has died.
pub fn vitals_route(engine: Engine) -> &'static str {
    match engine {
        Engine::Sglang => sglang::reply::VITALS_ROUTE,
        Engine::Vllm => vllm::reply::VITALS_ROUTE,
        Engine::Openai => openai::reply::VITALS_ROUTE,
    }
}
