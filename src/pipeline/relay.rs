//! Gives the client an answer, and keeps the request's record of how that went.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, StatusCode, Version};
use pingora_proxy::Session;
use tokio_util::task::AbortOnDropHandle;

use super::failure::blame;
use super::flow::{Break, Flow};
use super::legs::Answer;
use super::outlet::Chunked;
use super::watcher::StreamError;
use super::{Context, Proxy, Stop, headers, respond};
use crate::clock;
use crate::fleet::Lease;
use crate::request::Route;

impl Proxy {
    pub(super) async fn relay(
        &self,
        session: &mut Session,
        context: &mut Context,
        mut answer: Answer,
        route: &Route,
    ) -> Result<(), Stop> {
        let is_chunked = write_head(session, context, &mut answer).await?;
        let mut flow = Flow::new(answer, route.kind, context);
        loop {
            let outcome;
            if let Some(mut outlet) = is_chunked.then(|| Chunked::borrow(session)).flatten() {
                // In this task, each token would wake a dozen nested futures whose memory has long left the cache.
                let task = tokio::spawn(async move { (flow.run(&mut outlet).await, flow, outlet) });
                (outcome, flow, outlet) = AbortOnDropHandle::new(task).await.map_err(|_| Stop::ClientLeft)?;
                outlet.give_back(session);
            } else {
                outcome = flow.run(session).await;
            }
            let outcome = outcome.map(|piece| self.take_note(context, &mut flow, piece));
            (context.record.first_token, context.record.pieces) = (flow.first_token, flow.pieces);
            let (piece, is_last) = match outcome {
                Ok(piece) => (piece, flow.is_over()),
                Err(cause) => return Err(Box::pin(cut(session, context, flow, cause)).await),
            };
            if is_last || !piece.is_empty() {
                respond::write(session, context, piece, is_last).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// Before the client sees the piece, so that its next request finds the id known, or this request gone.
    fn take_note(&self, context: &mut Context, flow: &mut Flow, piece: Bytes) -> Bytes {
        flow.watcher.id.take().into_iter().for_each(|id| self.stored.remember(id, context));
        if let Some(error) = flow.watcher.error.take()
            && let Some(lease) = flow.answer.lease.take()
        {
            // The client gets the worker's own event. The target must not look quick for having failed.
            note_error(context, &lease, error);
        }
        let piece = flow.accept(piece);
        if flow.is_over() {
            finish(context, flow);
        }
        piece
    }
}

/// Says whether the body is to be chunked.
async fn write_head(session: &mut Session, context: &mut Context, answer: &mut Answer) -> Result<bool, Stop> {
    let mut head = answer.reply.head.take().expect("an answer is relayed once");
    let length = answer.reply.remaining().filter(|_| answer.logprobs.is_none());
    let is_chunked = length.is_none() && session.req_header().version == Version::HTTP_11;
    length.inspect(|length| headers::set(&mut head, CONTENT_LENGTH, (*length).into()));
    if is_chunked {
        headers::set(&mut head, TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    headers::for_client(&mut head, context);
    respond::write_head(session, context, head).await?;
    Ok(is_chunked)
}

fn note_error(context: &mut Context, lease: &Lease, error: StreamError) {
    let status = if let StreamError::Coded(status) = error { StatusCode::from_u16(status).ok() } else { None };
    (context.record.status, context.record.cause) = (status.unwrap_or(StatusCode::BAD_GATEWAY), Some("stream_error"));
    if status.is_some_and(|status| status.is_server_error()) {
        blame(lease.fleet(), lease.target(), context, "it reported an error within its stream");
    }
}

fn finish(context: &mut Context, Flow { answer, watcher, .. }: &mut Flow) {
    context.record.usage = watcher.usage();
    context.client.release();
    let output = context.record.usage.output.unwrap_or(1);
    answer.lease.take().into_iter().for_each(|lease| lease.complete(clock::now(), output));
    if let Some(prefill) = answer.prefill.take() {
        // Its cache has arrived, so its own reply is moments away. Letting it end keeps the connection.
        tokio::spawn(tokio::time::timeout(Duration::from_secs(5), prefill));
    }
}

/// Blames whoever broke the answer, and tells a stream's reader why it ends.
async fn cut(session: &mut Session, context: &Context, flow: Flow, cause: Break) -> Stop {
    let lease = flow.answer.lease.as_ref();
    let refusal = match cause {
        Break::ClientLeft => return Stop::ClientLeft,
        Break::Worker(refusal) => {
            lease.inspect(|lease| blame(lease.fleet(), lease.target(), context, &refusal.message));
            refusal
        }
        Break::Prefill(failure) => {
            let blamed = lease.filter(|_| failure.is_retryable()).zip(failure.targets.first());
            blamed.inspect(|(lease, target)| blame(lease.fleet(), target, context, "prefill failed"));
            failure.refusal()
        }
    };
    let (is_stream, is_between_events) = (flow.answer.reply.is_event_stream, flow.watcher.is_between_events());
    drop(flow);
    // Half an event is better left unfinished, but HTTP/1.0 has no other way to show a cut.
    if is_stream && (is_between_events || session.req_header().version == Version::HTTP_10) {
        let ending = if is_between_events { "" } else { "\n\n" };
        let event = format!("{ending}event: error\ndata: {}\n\n", refusal.to_json());
        _ = respond::write(session, context, event.into(), false).await;
    }
    refusal.into()
}
