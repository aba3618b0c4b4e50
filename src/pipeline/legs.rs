//! Runs a plan's legs up to the point where the client can be answered. When one fails, dropping the other closes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use pingora::http::RequestHeader;
use smallvec::SmallVec;
use tokio_util::task::AbortOnDropHandle;

use super::failure::{Cause, Failure, worker_timed_out};
use super::{Context, Stop, headers};
use crate::clock::{self, Seconds};
use crate::config::Engine;
use crate::control::ServedPool;
use crate::engine::plan::{Leg, Plan};
use crate::engine::sglang::reply::{PromptLogprobs, failure_within};
use crate::engine::{sanitize, vllm};
use crate::fleet::Lease;
use crate::json::Edits;
use crate::request::{RANK_HEADER, Request};
use crate::scheduler::Placement;
use crate::throttle::throttled;
use crate::upstream::Reply;

/// For the replies that must be read whole: prefill's, and decode's when logprobs are merged in.
const MAX_WHOLE_REPLY: usize = 256 << 20;

/// Copying a body this small costs less than the kernel's path for a list of slices.
const COPIED_BYTES: usize = 8 << 10;

/// A reply that the client will get.
pub struct Answer {
    pub reply: Reply,
    /// `None` for a worker's error, which is only passed on.
    pub lease: Option<Lease>,
    /// When to give up on its first token. An error has only as long as a pause between two.
    pub deadline: Option<Seconds>,
    /// A prefill leg that is still running.
    pub prefill: Option<AbortOnDropHandle<Result<Bytes, Box<Failure>>>>,
    /// To be merged into a stream.
    pub logprobs: Option<PromptLogprobs>,
}

impl Answer {
    fn new(reply: Reply, lease: Option<Lease>) -> Self {
        Self { reply, lease, deadline: None, prefill: None, logprobs: None }
    }

    /// A worker's own error is passed on.
    pub(super) fn of_failure(failure: Failure) -> Result<Self, Stop> {
        match failure.cause {
            Cause::Status(reply) => Ok(Self::new(*reply, None)),
            _ => Err(failure.refusal().into()),
        }
    }
}

/// One leg, ready to go. It owns all that it needs, since a prefill leg may outlive the search.
struct Outgoing {
    served: Arc<ServedPool>,
    request: Arc<Request>,
    lease: Lease,
    /// Up to `Content-Length`, which depends on the edits.
    head: Vec<u8>,
    edits: Edits,
    trusted: bool,
}

pub struct Legs {
    prefill: Option<Box<Outgoing>>,
    main: Outgoing,
    relayed: bool,
}

impl Legs {
    pub fn new(
        client: &RequestHeader,
        context: &Context,
        served: &Arc<ServedPool>,
        request: &Arc<Request>,
        (plan, placement): (Plan, Placement),
    ) -> Self {
        let outgoing = |(leg, lease): (Leg, Lease)| {
            let path = client.uri.path_and_query().map_or("/", |path| path.as_str());
            let mut head = lease.target().worker.endpoint.head(client.method.as_str(), path);
            let mut add = headers::appending_to(&mut head);
            headers::for_worker(&client.headers, context, served.key.as_deref(), &mut add);
            leg.rank_header.inspect(|rank| add(RANK_HEADER, &[itoa::Buffer::new().format(*rank).as_bytes()]));
            drop(add);
            let trusted = context.client.is_trusted();
            Outgoing { served: served.clone(), request: request.clone(), lease, head, edits: leg.edits, trusted }
        };
        let prefill = plan.prefill.zip(placement.prefill).map(outgoing).map(Box::new);
        Self { prefill, main: outgoing((plan.main, placement.main)), relayed: plan.relayed }
    }

    pub async fn send(self, patience: Duration) -> Result<Answer, Box<Failure>> {
        let target = |leg: &Outgoing| leg.lease.target().clone();
        let (main_target, prefill_target) = (target(&self.main), self.prefill.as_deref().map(target));
        let (deadline, prefilled) = (clock::now() + patience.as_secs_f64(), AtomicBool::new(false));
        let legs = std::pin::pin!(async {
            match self.prefill {
                None => self.main.answer().await,
                Some(prefill) if self.relayed => Box::pin(in_turn(*prefill, self.main, &prefilled)).await,
                Some(prefill) => Box::pin(together(*prefill, self.main, &prefilled)).await,
            }
        });
        if let Ok(answer) = tokio::time::timeout(patience, legs).await {
            return answer.map(|answer| Answer { deadline: Some(deadline), ..answer });
        }
        // Legs that go together wait for each other, so either may be the one that is stuck.
        let prefill = prefill_target.filter(|_| !prefilled.load(Ordering::Relaxed));
        let main = Some(main_target).filter(|_| prefill.is_none() || !self.relayed);
        let targets = prefill.into_iter().chain(main).collect();
        Err(Box::new(Failure { targets, cause: Cause::Broken(worker_timed_out()) }))
    }
}

async fn in_turn(prefill: Outgoing, mut decode: Outgoing, prefilled: &AtomicBool) -> Result<Answer, Box<Failure>> {
    let worker = prefill.lease.target().worker.clone();
    let reply = prefill.run_to_end().await?;
    prefilled.store(true, Ordering::Relaxed);
    if !vllm::plan::relay(reply, &mut decode.edits) {
        decode.served.metrics.missing_transfers.inc();
        throttled!(warn, "{} gave no kv_transfer_params, so decode prefills again; is it running NIXL?", worker.url());
    }
    decode.answer().await
}

async fn together(prefill: Outgoing, decode: Outgoing, prefilled: &AtomicBool) -> Result<Answer, Box<Failure>> {
    let wants_logprobs = PromptLogprobs::are_wanted(&decode.request);
    let mut prefill = Box::pin(prefill.run_to_end());
    let mut decode = std::pin::pin!(decode.answer());
    let (mut answer, mut has_begun) = (None::<Answer>, false);
    // Until decode's body begins, its head proves nothing, and prefill's failure can still be retried or shown.
    let reply = loop {
        let is_waiting = !has_begun;
        let progress = async {
            match &mut answer {
                None => answer = Some(decode.as_mut().await?),
                Some(Answer { reply, lease, .. }) => {
                    reply.peek().await.map_err(|error| Failure::of(lease.as_ref().expect("a good answer"), error))?;
                    has_begun = true;
                }
            }
            Ok::<_, Box<Failure>>(())
        };
        tokio::select! {
            biased;
            reply = &mut prefill => break reply?,
            progress = progress, if is_waiting => progress?,
        }
        if let Some(answer) = answer.take_if(|_| has_begun && !wants_logprobs) {
            return Ok(Answer { prefill: Some(AbortOnDropHandle::new(tokio::spawn(prefill))), ..answer });
        }
    };
    prefilled.store(true, Ordering::Relaxed);
    let mut answer = match answer {
        Some(answer) => answer,
        None => decode.await?,
    };
    answer.logprobs = wants_logprobs.then(|| PromptLogprobs::from_reply(&reply));
    if let (Some(logprobs), Some(lease)) = (answer.logprobs.take_if(|_| !answer.reply.is_event_stream), &answer.lease) {
        let whole = answer.reply.collect(MAX_WHOLE_REPLY).await.map_err(|error| Failure::of(lease, error))?;
        answer.reply.replace_body(logprobs.merge(&whole, false));
    }
    Ok(answer)
}

impl Outgoing {
    /// Up to a stream's head, or to the first bytes of any other answer.
    async fn answer(mut self) -> Result<Answer, Box<Failure>> {
        let mut reply = self.send().await?;
        if !reply.is_event_stream {
            reply.peek().await.map_err(|error| Failure::of(&self.lease, error))?;
        }
        Ok(Answer::new(reply, Some(self.lease)))
    }

    /// Prefill's whole reply. Closing any sooner would abort the transfer.
    async fn run_to_end(mut self) -> Result<Bytes, Box<Failure>> {
        let mut reply = self.send().await?;
        reply.peek().await.map_err(|error| Failure::of(&self.lease, error))?;
        self.lease.first_token(clock::now());
        let whole = reply.collect(MAX_WHOLE_REPLY).await.map_err(|error| Failure::of(&self.lease, error))?;
        let is_sglang = self.lease.target().worker.engine != Engine::Vllm;
        if let Some(refusal) = is_sglang.then(|| failure_within(&whole)).flatten() {
            return Err(Failure::of(&self.lease, Cause::Reported(refusal)));
        }
        self.lease.complete(clock::now(), 1);
        Ok(whole)
    }

    async fn send(&mut self) -> Result<Reply, Box<Failure>> {
        let mut parts = match self.request.body.text().is_empty() {
            true => SmallVec::new(),
            false => self.edits.apply(&self.request.body, |name| sanitize::strips_field(name, self.trusted)),
        };
        let size = parts.iter().map(|part| part.len()).sum::<usize>();
        // Whatever curl's default says, the scan has shown that this is JSON.
        self.head.extend_from_slice(b"content-type: application/json\r\ncontent-length: ");
        self.head.extend_from_slice(itoa::Buffer::new().format(size).as_bytes());
        self.head.extend_from_slice(b"\r\n\r\n");
        if size <= COPIED_BYTES {
            self.head.reserve_exact(size);
            parts.drain(..).for_each(|part| self.head.extend_from_slice(part));
        }
        parts.insert(0, &self.head);
        let cause = match self.lease.target().worker.endpoint.send(&self.served.dialer, &parts).await {
            Ok(reply) if reply.status.is_success() => return Ok(reply),
            Ok(reply) => Cause::Status(reply.into()),
            Err(error) => error.into(),
        };
        self.lease.retract(&self.request);
        Err(Failure::of(&self.lease, cause))
    }
}
