//! The tokens that a request may use, as far as its body tells.

use super::limit::Allowance;
use crate::error::{Refusal, Retry};
use crate::request::{Kind, Request};

/// The least that is reserved for each answer of a request that sets no `max_tokens`.
const ASSUMED_OUTPUT: u64 = 1024;
/// A prompt is taken for too long only if it still is at this fraction of its estimate.
const ESTIMATE_MARGIN: u64 = 2;
/// Keeps the sum of all reservations far from overflow, whatever clients ask for.
const MAX_RESERVED: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// An estimate.
    pub prompt: u64,
    /// The number of answers: the batch's size times `n`.
    pub answers: u64,
    /// For each answer.
    pub max_tokens: Option<u64>,
}

impl Cost {
    /// For a request whose body is not read. It is admitted while any token is left.
    pub const UNREAD: Self = Self { prompt: 1, answers: 0, max_tokens: None };

    pub fn of(request: &Request) -> Self {
        if request.route.kind == Kind::Utility {
            return Self::default();
        }
        let prompts = if request.route.generates() { request.batch_size.unwrap_or(1) } else { 0 };
        Self {
            prompt: request.rough_tokens().into(),
            answers: (prompts as u64).saturating_mul(request.samples() as u64),
            // To llama.cpp, -1 means no limit.
            max_tokens: request.max_tokens().filter(|tokens| *tokens >= 0.0).map(|tokens| tokens as u64),
        }
    }

    /// The tokens that must be free for the request to be admitted. A guess at its answers' length refuses nothing.
    pub fn needed(&self) -> u64 {
        self.prompt.saturating_add(self.output(1))
    }

    /// The tokens that are held for the request until it settles, where an answer with no limit has `usual_output`.
    pub fn reserved(&self, usual_output: u64) -> u64 {
        self.prompt.saturating_add(self.output(usual_output.max(ASSUMED_OUTPUT))).min(MAX_RESERVED)
    }

    /// Refuses a request that no wait would help.
    pub fn check_size(&self, allowance: &Allowance) -> Result<(), Refusal> {
        let Some((limit, allowed)) = allowance.token_ceiling() else { return Ok(()) };
        let output = self.output(1);
        if output.saturating_add(self.prompt / ESTIMATE_MARGIN) <= allowed {
            return Ok(());
        }
        let message = format!(
            "The request can never fit this key's tenant's {allowed} `{}`: its prompt has about {} tokens, and it \
             asks for up to {output} more. Shorten the prompt, or lower `max_tokens` or `n`.",
            limit.name(),
            self.prompt,
        );
        Err(Refusal { retry: Retry::Never, ..Refusal::too_many("request_over_limit", message) })
    }

    fn output(&self, if_unstated: u64) -> u64 {
        self.answers.saturating_mul(self.max_tokens.unwrap_or(if_unstated))
    }
}
