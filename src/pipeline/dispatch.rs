//! Runs a plan's legs up to the point where the client can be answered. When one fails, the other is closed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use smallvec::SmallVec;
use tokio_util::task::AbortOnDropHandle;

use super::answer::Answer;
use super::editor::Editor;
use super::failure::{Cause, Failure, record_refusal};
use super::inspector::ResponseInspector;
use super::linger::LingeringPrefill;
use super::meter::Meter;
use super::redact::Redactor;
use super::search::Search;
use super::sender::{Handling, Sender, is_background};
use super::watchdog::Watchdog;
use super::{hosted, preamble};
use crate::clock::{self, Seconds};
use crate::control::{Metering, ServedPool};
use crate::engine::plan::{Leg, Order, Plan};
use crate::engine::sglang::reply::PromptLogprobs;
use crate::engine::usage::Unasked;
use crate::engine::{self, sanitize, vllm};
use crate::error::Refusal;
use crate::fleet::Lease;
use crate::json::{Edits, Value};
use crate::observe::Usage;
use crate::request::{Kind, Request};
use crate::scheduler::Placement;
use crate::throttle::throttled;
use crate::upstream::Reply;

/// For the replies that must be read whole: prefill's, and decode's when logprobs are merged in.
const MAX_WHOLE_REPLY: usize = 256 << 20;

/// An error that must be redacted is read whole, within these limits.
const MAX_ERROR: usize = 1 << 20;
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);

/// How much later than prefill a decode worker may act on an abort.
const ABORT_SKEW: Duration = Duration::from_secs(2);

/// Copying a body this small costs less than the kernel's path for a list of slices.
const COPIED_BYTES: usize = 8 << 10;

/// An answer that is larger than this is edited on another thread, where it cannot hold up other clients' tokens.
const EDITED_INLINE: usize = 1 << 20;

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
    /// For a decode leg that prefill must outlive: whether its worker has the request, and has not failed it.
    is_pending: Option<Arc<AtomicBool>>,
    editor: Option<Box<Editor>>,
    /// For a prefill leg whose figure for cache hits is the only true one: where that goes.
    hit: Option<Arc<OnceLock<u64>>>,
}

impl Dispatch {
    /// Plans each leg: its rank, and the fields by which prefill and decode meet.
    pub fn new(sender: &Sender, search: &Search, placement: Placement) -> Result<Self, Refusal> {
        let (served, request) = (&search.served, search.request());
        let trusted = sender.client.is_trusted() && !served.is_hosted;
        let prefill = placement.prefill.as_ref().map(Lease::target);
        let plan = match served.is_hosted {
            true => Ok(Plan::hosted()),
            false => Plan::new(request, trusted, served.pool.connector, prefill, placement.main.target()),
        };
        let plan = match plan {
            Ok(plan) => plan,
            Err(refusal) => {
                for lease in placement.prefill.iter().chain([&placement.main]) {
                    lease.retract(request);
                }
                return Err(refusal);
            }
        };
        let outgoing = |(mut leg, lease): (Leg, Lease)| {
            if let Some(model) = request.model.as_ref().filter(|_| sender.handling.public_name.is_some()) {
                leg.edits.set("model", model);
            }
            Outgoing {
                served: served.clone(),
                request: request.clone(),
                head: sender.head_for(search, lease.target(), leg.rank_header),
                lease,
                edits: leg.edits,
                trusted,
                is_pending: None,
                editor: None,
                hit: None,
            }
        };
        let mut prefill = plan.prefill.zip(placement.prefill).map(outgoing).map(Box::new);
        if let Some(leg) = &mut prefill {
            leg.hit = sender.prefill_hit.clone();
        }
        let mut main = outgoing((plan.main, placement.main));
        main.add_editor(sender.handling);
        Ok(Self { prefill, main, order: plan.order })
    }

    pub fn watchdog(&self, timeout: Seconds) -> Watchdog {
        let prefill = self.prefill.as_ref().map(|leg| leg.lease.target().clone());
        Watchdog::new(prefill, self.main.lease.target().clone(), self.order, timeout)
    }

    /// Sends the legs, and sets `prefilled` when a prefill leg has ended.
    pub async fn send(self, prefilled: &OnceLock<Seconds>) -> Result<Answer, Box<Failure>> {
        match (self.prefill, self.order) {
            (None, _) => self.main.answer().await,
            (Some(prefill), Order::InTurn) => Box::pin(in_turn(*prefill, self.main, prefilled)).await,
            (Some(prefill), Order::Together) => Box::pin(together(*prefill, self.main, prefilled)).await,
        }
    }
}

async fn in_turn(
    prefill: Outgoing,
    mut decode: Outgoing,
    prefilled: &OnceLock<Seconds>,
) -> Result<Answer, Box<Failure>> {
    let worker = prefill.lease.target().worker.clone();
    let reply = prefill.run_to_end().await?;
    _ = prefilled.set(clock::now());
    if !vllm::plan::relay(reply, &mut decode.edits) {
        decode.served.metrics.missing_transfers.inc();
        throttled!(warn, "{} gave no kv_transfer_params, so decode prefills again; is it running NIXL?", worker.url());
    }
    decode.answer().await
}

async fn together(
    prefill: Outgoing,
    mut decode: Outgoing,
    prefilled: &OnceLock<Seconds>,
) -> Result<Answer, Box<Failure>> {
    let engine = prefill.lease.target().worker.engine;
    let wants_logprobs = engine::plan::merges_logprobs(engine, &decode.request);
    if engine::plan::decode_outwaits_client(engine, decode.served.pool.connector) {
        decode.is_pending = Some(Arc::default());
    }
    let mut prefill = LingeringPrefill::new(
        prefill.run_to_end(),
        decode.is_pending.clone(),
        decode.served.rules.timeouts.first_byte.0,
    );
    let mut decode = std::pin::pin!(decode.answer());
    // Until decode's answer begins, prefill's failure can still be retried or shown.
    let (reply, mut answer) = tokio::select! {
        biased;
        reply = &mut prefill => {
            let reply = match reply {
                Ok(reply) => reply,
                // A retry would undo a trainer's abort, which reaches decode too.
                Err(failure) if failure.cause.refusal().code == crate::error::PREFILL_ABORTED => {
                    return tokio::time::timeout(ABORT_SKEW, decode).await.unwrap_or(Err(failure));
                }
                Err(failure) => return Err(failure),
            };
            _ = prefilled.set(clock::now());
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
    /// Gives the leg an editor if its answer must be renamed or read exactly, and asks for the usage that it will read.
    fn add_editor(&mut self, handling: &Handling) {
        let request = &*self.request;
        let (kind, public_name) = (handling.counted_as(request), handling.public_name.as_deref());
        let is_list = kind == Kind::Generate && (request.batch_size.is_some() || request.samples_several());
        let is_read = kind != Kind::Utility && (self.served.metering != Metering::Glance || is_list);
        if !is_read && public_name.is_none() {
            return;
        }
        let mut unasked = Unasked::default();
        if self.served.metering == Metering::Ask {
            unasked = engine::usage::ask(request, self.lease.target().worker.engine, &mut self.edits);
        }
        // SGLang's own route lists each sample as an answer of its own.
        let samples = request.body.get("n").and_then(Value::as_number).filter(|_| kind != Kind::Generate);
        self.editor =
            Some(Editor::new(Meter::new(kind, samples.map_or(1, |count| count as usize)), public_name, unasked).into());
    }

    /// Sends the leg, and waits for a stream's first token or the first bytes of any other answer.
    async fn answer(mut self) -> Result<Answer, Box<Failure>> {
        let reply = match self.begin().await {
            Ok(reply) => reply,
            Err(cause) => return Err(self.fail(cause)),
        };
        let added = (reply.is_event_stream && self.edits.adds_fields()).then(|| Box::new(self.edits));
        Ok(Answer { added, editor: self.editor, ..Answer::new(reply, self.lease.target().clone(), Some(self.lease)) })
    }

    async fn begin(&mut self) -> Result<Reply, Cause> {
        let mut reply = self.send().await?;
        if !reply.is_event_stream
            && let Some(mut editor) = self.editor.take()
        {
            let body = reply.collect(MAX_WHOLE_REPLY).await?;
            let is_large = body.len() > EDITED_INLINE;
            let edit = move || (editor.whole(body), editor);
            let (body, editor) = match is_large {
                true => tokio::task::spawn_blocking(edit).await.map_err(|_| Cause::Local(Refusal::stopping()))?,
                false => edit(),
            };
            reply.replace_body(body);
            self.editor = Some(editor);
            return Ok(reply);
        }
        let route = self.request.route;
        // A background response's client needs the id in the first event, to cancel it or come back to it.
        if !(reply.is_event_stream && route.generates()) || is_background(&self.request) {
            reply.peek().await?;
            return Ok(reply);
        }
        let Some(status) = preamble::hold(&mut reply, &mut self.lease, route.kind).await? else { return Ok(reply) };
        let status = match engine::reply::code_mistake(self.lease.target().worker.engine, reply.peeked()) {
            Some(coded) => {
                reply.unread(coded);
                StatusCode::BAD_REQUEST
            }
            None => status,
        };
        if let Some(redactor) = Redactor::new(&self.edits) {
            reply.unread(redactor.body(reply.peeked()));
        }
        Err(Cause::Answered(status, reply.into()))
    }

    /// Prefill's whole reply. Closing any sooner would abort the transfer.
    async fn run_to_end(mut self) -> Result<Bytes, Box<Failure>> {
        match self.read_whole().await {
            Ok(whole) => {
                if let Some(hit) = self.hit.take() {
                    self.count_hits(&whole, &hit);
                }
                self.lease.complete(clock::now(), 1);
                Ok(whole)
            }
            Err(cause) => Err(self.fail(cause)),
        }
    }

    /// Counts the cache hit that prefill's `reply` reports.
    fn count_hits(&mut self, reply: &[u8], hit: &OnceLock<u64>) {
        let mut inspector = ResponseInspector::new(self.request.route.kind, false, false);
        inspector.observe(reply);
        if let Usage { prompt: Some(prompt), cached: Some(cached), .. } = inspector.usage() {
            self.lease.saw_usage(prompt, cached);
            self.lease.fleet().count_hits(self.lease.target(), prompt, cached);
            _ = hit.set(cached);
        }
    }

    async fn read_whole(&mut self) -> Result<Bytes, Cause> {
        let mut reply = self.send().await?;
        reply.peek().await?;
        self.lease.first_token(clock::now());
        let whole = reply.collect(MAX_WHOLE_REPLY).await?;
        let Some(mut refusal) = engine::reply::prefill_failure(self.lease.target().worker.engine, &whole) else {
            return Ok(whole);
        };
        if let Some(redactor) = Redactor::new(&self.edits) {
            refusal.message = redactor.text(&refusal.message);
        }
        Err(Cause::Reported(refusal))
    }

    async fn send(&mut self) -> Result<Reply, Cause> {
        let mut parts = match self.request.body.size() == 0 {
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
        let endpoint = &self.lease.target().worker.endpoint;
        let mut reply = endpoint.send_noting(&self.served.dialer, &parts, self.is_pending.as_deref()).await?;
        if self.served.is_hosted {
            hosted::screen(&mut reply)?;
        }
        if reply.status.is_success() {
            return Ok(reply);
        }
        Err(Box::pin(read_error(reply, Redactor::new(&self.edits))).await)
    }

    fn fail(self, cause: Cause) -> Box<Failure> {
        if let Some(is_pending) = &self.is_pending {
            is_pending.store(false, Ordering::Relaxed);
        }
        let failure = Failure::of(self.lease.target(), cause);
        self.lease.retract(&self.request);
        // A worker that lacks a stored response or a page is right to say so.
        if let Some(status) = failure.cause.status().filter(StatusCode::is_client_error)
            && !self.request.route.prompt.is_empty()
        {
            record_refusal(self.lease, status);
        }
        failure
    }
}

/// Reads as much of an error as it takes to redact it, and to see why a 400 was given.
async fn read_error(mut reply: Reply, redactor: Option<Redactor>) -> Cause {
    let status = reply.status;
    if let Some(redactor) = redactor {
        let Ok(Ok(body)) = tokio::time::timeout(ERROR_TIMEOUT, reply.collect(MAX_ERROR)).await else {
            let message = format!("The worker answered {status}, with a body that is too large or broke off.");
            return Cause::Reported(Refusal::new(status, "worker_failed", message));
        };
        reply.replace_body(redactor.body(&body));
    } else if status == StatusCode::BAD_REQUEST {
        _ = tokio::time::timeout(ERROR_TIMEOUT, reply.peek()).await;
    }
    Cause::Answered(status, reply.into())
}
