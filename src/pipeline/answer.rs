//! A worker's reply that the client will get.

use bytes::Bytes;
use tokio_util::task::AbortOnDropHandle;

use super::editor::Editor;
use super::failure::{Cause, Failure};
use crate::clock::Seconds;
use crate::engine::sglang::reply::PromptLogprobs;
use crate::error::Refusal;
use crate::fleet::{Lease, Target};
use crate::json::Edits;
use crate::upstream::Reply;

pub struct Answer {
    pub reply: Reply,
    pub target: Target,
    /// `None` for a worker's error, which is only passed on.
    pub lease: Option<Lease>,
    /// When to give up on its first token. An error has only as long as a pause between two.
    pub deadline: Option<Seconds>,
    /// A prefill leg that is still running.
    pub prefill: Option<AbortOnDropHandle<Result<Bytes, Box<Failure>>>>,
    /// To be merged into a stream.
    pub logprobs: Option<PromptLogprobs>,
    /// What was added to a stream's request, and must be taken out of an error within it.
    pub added: Option<Box<Edits>>,
    /// It has already seen an answer that is not streamed.
    pub editor: Option<Box<Editor>>,
}

impl Answer {
    pub fn new(reply: Reply, target: Target, lease: Option<Lease>) -> Self {
        Self { reply, target, lease, deadline: None, prefill: None, logprobs: None, added: None, editor: None }
    }

    /// A worker's own error is passed on. Any other failure is told in the gateway's words.
    pub fn of_failure(mut failure: Failure) -> Result<Self, Refusal> {
        match (failure.cause, failure.targets.pop()) {
            (Cause::Answered(_, reply), Some(target)) => Ok(Self::new(*reply, target, None)),
            (cause, _) => Err(cause.refusal()),
        }
    }

    /// The length of the body that the client will get, if it is known. A stream may be edited on its way.
    pub fn length(&self) -> Option<u64> {
        self.reply.remaining().filter(|_| !self.reply.is_event_stream)
    }
}
