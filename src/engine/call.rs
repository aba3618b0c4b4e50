//! A trainer's command as each engine takes it, and what the answer says.

use super::command::{Call, Command};
use super::pages::Page;
use super::{sglang, vllm};
use crate::config::Engine;
use crate::error::excerpt;

/// The error says why the engine cannot be given this command.
pub fn of(engine: Engine, command: &Command) -> Result<Call, String> {
    match engine {
        Engine::Sglang => Ok(sglang::command::call(command)),
        Engine::Vllm => Ok(vllm::command::call(command)),
        Engine::Openai => Err("it is not known to be SGLang or vLLM".into()),
    }
}

/// Why a worker's answer to a command is a failure, or `None` if it is not.
pub fn failure(engine: Engine, answer: &Page) -> Option<String> {
    let known = match engine {
        Engine::Vllm => vllm::command::failure(answer),
        Engine::Sglang | Engine::Openai => None,
    };
    let by_status =
        || format!("it answered {}: {}", answer.status, excerpt(String::from_utf8_lossy(&answer.body).trim()));
    known.map(Into::into).or_else(|| (!answer.status.is_success()).then(by_status))
}
