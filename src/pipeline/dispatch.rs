//! Runs a plan's legs up to the point where the client can be answered. When one fails, dropping the other closes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use pingora::http::RequestHeader;
use smallvec::SmallVec;
use tokio_util::task::AbortOnDropHandle;

use super::answer::Answer;
use super::client::Client;
use super::failure::{Cause, Failure};
use super::headers;
use super::route::Search;
use crate::clock;
use crate::control::ServedPool;
use crate::engine::plan::{Leg, Order, Plan};
use crate::engine::sglang::reply::PromptLogprobs;
use crate::engine::{self, sanitize, vllm};
use crate::error::Refusal;
use crate::fleet::Lease;
use crate::json::Edits;
use crate::request::Request;
use crate::scheduler::Placement;
use crate::throttle::throttled;
use crate::upstream::Reply;

/// For the replies that must be read whole: prefill's, and decode's when logprobs are merged in.
const MAX_WHOLE_REPLY: usize = 256 << 20;

/// Copying a body this small costs less than the kernel's path for a list of slices.
const COPIED_BYTES: usize = 8 << 10;

/// One attempt's requests to its workers.
pub struct Dispatch {
    prefill: Option<Box<Outgoing>>,
    main: Outgoing,
    order: Order,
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

impl Dispatch {
    /// Plans each leg: its rank, and the fields by which prefill and decode meet.
    pub fn new(head: &RequestHeader, client: &Client, search: &Search, placement: Placement) -> Result<Self, Refusal> {
        let (served, request, trusted) = (&search.served, search.request(), client.is_trusted());
        let prefill = placement.prefill.as_ref().map(Lease::target);
        let plan = Plan::new(request, trusted, served.pool.connector, prefill, placement.main.target())?;
        let outgoing = |(leg, lease): (Leg, Lease)| {
            let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
            let mut lines = lease.target().worker.endpoint.head(head.method.as_str(), path);
            let key = served.key.as_deref();
            headers::for_worker(&head.headers, client, key, leg.rank_header, headers::appending_to(&mut lines));
            Outgoing { served: served.clone(), request: request.clone(), lease, head: lines, edits: leg.edits, trusted }
        };
        let prefill = plan.prefill.zip(placement.prefill).map(outgoing).map(Box::new);
        Ok(Self { prefill, main: outgoing((plan.main, placement.main)), order: plan.order })
    }

    pub async fn send(self, timeout: Duration) -> Result<Answer, Box<Failure>> {
        let main_target = self.main.lease.target().clone();
        let prefill_target = self.prefill.as_ref().map(|leg| leg.lease.target().clone());
        let deadline = clock::now() + timeout.as_secs_f64();
        let prefilled = AtomicBool::new(false);
        let legs = std::pin::pin!(async {
            match (self.prefill, self.order) {
                (None, _) => self.main.answer(false).await,
                (Some(prefill), Order::InTurn) => Box::pin(in_turn(*prefill, self.main, &prefilled)).await,
                (Some(prefill), Order::Together) => Box::pin(together(*prefill, self.main, &prefilled)).await,
            }
        });
        if let Ok(answer) = tokio::time::timeout(timeout, legs).await {
            return answer.map(|answer| Answer { deadline: Some(deadline), ..answer });
        }
        // Legs that go together wait for each other, so either may be the one that is stuck.
        let prefill = prefill_target.filter(|_| !prefilled.load(Ordering::Relaxed));
        let main = Some(main_target).filter(|_| prefill.is_none() || self.order == Order::Together);
        Err(Box::new(Failure { targets: prefill.into_iter().chain(main).collect(), cause: Cause::timed_out() }))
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
    decode.answer(false).await
}

async fn together(prefill: Outgoing, decode: Outgoing, prefilled: &AtomicBool) -> Result<Answer, Box<Failure>> {
    let wants_logprobs = engine::plan::merges_logprobs(prefill.lease.target().worker.engine, &decode.request);
    let mut prefill = Box::pin(prefill.run_to_end());
    let mut decode = std::pin::pin!(decode.answer(true));
    // Until decode's answer begins, prefill's failure can still be retried or shown.
    let (reply, mut answer) = tokio::select! {
        biased;
        reply = &mut prefill => {
            let reply = reply?;
            prefilled.store(true, Ordering::Relaxed);
            (reply, decode.await?)
        }
        answer = &mut decode => {
            let answer = answer?;
            if !wants_logprobs {
                return Ok(Answer { prefill: Some(AbortOnDropHandle::new(tokio::spawn(prefill))), ..answer });
            }
            (prefill.await?, answer)
        }
    };
    if wants_logprobs {
        let logprobs = PromptLogprobs::from_reply(&reply);
        if answer.reply.is_event_stream {
            answer.logprobs = Some(logprobs);
        } else {
            let whole = answer.reply.collect(MAX_WHOLE_REPLY).await;
            let whole = whole.map_err(|error| Failure::of(&answer.target, error))?;
            answer.reply.replace_body(logprobs.merge(&whole, false));
        }
    }
    Ok(answer)
}

impl Outgoing {
    /// Sends the leg, and waits until its answer has begun.
    async fn answer(mut self, awaits_body: bool) -> Result<Answer, Box<Failure>> {
        let mut reply = self.send().await?;
        if awaits_body || !reply.is_event_stream {
            reply.peek().await.map_err(|error| self.failure(error))?;
        }
        Ok(Answer::new(reply, self.lease.target().clone(), Some(self.lease)))
    }

    /// Prefill's whole reply. Closing any sooner would abort the transfer.
    async fn run_to_end(mut self) -> Result<Bytes, Box<Failure>> {
        let mut reply = self.send().await?;
        reply.peek().await.map_err(|error| self.failure(error))?;
        self.lease.first_token(clock::now());
        let whole = reply.collect(MAX_WHOLE_REPLY).await.map_err(|error| self.failure(error))?;
        if let Some(refusal) = engine::reply::prefill_failure(self.lease.target().worker.engine, &whole) {
            return Err(self.failure(Cause::Reported(refusal)));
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
            Ok(reply) => Cause::Answered(reply.status, reply.into()),
            Err(error) => error.into(),
        };
        self.lease.retract(&self.request);
        Err(self.failure(cause))
    }

    fn failure(&self, cause: impl Into<Cause>) -> Box<Failure> {
        Failure::of(self.lease.target(), cause)
    }
}
