//! Passes an answer on as it arrives. Nothing more is read until the client has taken the last piece.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, StatusCode, Version};
use pingora_proxy::Session;
use tokio::time::Instant;

use super::exchange::blame;
use super::legs::{Answer, worker_failed, worker_timed_out};
use super::respond::client_left;
use super::watcher::Watcher;
use super::{Context, Proxy, Stop, headers};
use crate::clock::{self, Seconds};
use crate::error::Refusal;
use crate::fleet::Lease;
use crate::request::{Kind, Route};

impl Proxy {
    pub(super) async fn relay(
        &self,
        session: &mut Session,
        context: &mut Context,
        mut answer: Answer,
        route: &Route,
    ) -> Result<(), Stop> {
        write_head(session, context, &mut answer).await?;
        let (is_stream, is_good) = (answer.reply.is_event_stream, answer.lease.is_some());
        let kind = if is_good { route.kind } else { Kind::Utility };
        let mut watcher = Watcher::new(kind, is_stream, answer.reply.ends_by_closing());
        let idle = context.settings.config.timeouts.idle.as_seconds();
        let mut due = answer.deadline.max(if is_good { 0.0 } else { clock::now() + idle });
        // One timer serves the whole answer. It is only moved when it fires, so a token costs it nothing.
        let mut timer = std::pin::pin!(tokio::time::sleep(until(due, idle)));
        let (mut last_token, mut partial_line) = (None, Vec::new());

        let refusal = loop {
            let piece = tokio::select! {
                biased;
                piece = answer.reply.next() => piece,
                stop = client_left(session) => return Err(stop),
                prefill = async { answer.prefill.as_mut().expect("still running").await }, if answer.prefill.is_some() => {
                    answer.prefill = None;
                    let Ok(Err(failure)) = prefill else { continue };
                    let fleets = answer.lease.iter().map(Lease::fleet).filter(|_| failure.is_retryable());
                    fleets.zip(&failure.targets).for_each(|(fleet, target)| blame(fleet, target, context, "prefill failed"));
                    drop(answer);
                    return Err(cut(session, is_stream && watcher.is_between_events(), failure.refusal()).await);
                }
                () = &mut timer => {
                    if clock::now() >= due {
                        break worker_timed_out();
                    }
                    timer.as_mut().reset(Instant::now() + until(due, idle));
                    continue;
                }
            };
            let mut piece = match piece {
                Ok(piece) => piece,
                Err(error) => break worker_failed(error),
            };
            let (now, is_last) = (clock::now(), answer.reply.remaining() == Some(0));
            watcher.observe(&piece).into_iter().for_each(|id| self.stored.remember(id, context));
            if is_last && watcher.awaits_done {
                break worker_failed("it closed the stream before the end");
            }
            if let Some((status, lease)) = watcher.error.and_then(|status| Some((status, answer.lease.take()?))) {
                // The client gets the worker's own event. The target must not look quick for having failed.
                note_error(context, &lease, status);
            }
            if watcher.has_token || is_last {
                due = now + idle;
                answer.lease.iter_mut().for_each(|lease| lease.first_token(now));
            }
            if watcher.has_token && is_stream && answer.lease.is_some() && !piece.is_empty() {
                time_token(context, last_token.replace(now), now);
            }
            if let Some(logprobs) = &answer.logprobs {
                partial_line.extend_from_slice(&piece);
                let whole = if is_last {
                    partial_line.len()
                } else {
                    memchr::memrchr(b'\n', &partial_line).map_or(0, |at| at + 1)
                };
                piece = logprobs.merge(partial_line.drain(..whole).as_slice(), true);
            }
            if is_last {
                // Before the client sees the end, so that its next request finds this one gone.
                finish(context, &mut answer, &watcher, now);
            }
            if is_last || !piece.is_empty() {
                session.downstream_session.write_response_body(piece, is_last).await.map_err(|_| Stop::ClientLeft)?;
            }
            if is_last {
                return Ok(());
            }
        };
        answer.lease.iter().for_each(|lease| blame(lease.fleet(), lease.target(), context, &refusal.message));
        drop(answer);
        Err(cut(session, is_stream && watcher.is_between_events(), refusal).await)
    }
}

async fn write_head(session: &mut Session, context: &mut Context, answer: &mut Answer) -> Result<(), Stop> {
    let mut head = answer.reply.head.take().expect("an answer is relayed once");
    match answer.reply.remaining().filter(|_| answer.logprobs.is_none()) {
        Some(length) => headers::set(&mut head, CONTENT_LENGTH, length.into()),
        None if session.req_header().version == Version::HTTP_11 => {
            headers::set(&mut head, TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        None => {}
    }
    headers::for_client(&mut head, context);
    session.downstream_session.write_response_header(head).await.map_err(|_| Stop::ClientLeft)
}

fn until(due: Seconds, at_most: Seconds) -> Duration {
    Duration::from_secs_f64((due - clock::now()).clamp(0.0, at_most))
}

fn time_token(context: &mut Context, previous: Option<Seconds>, now: Seconds) {
    let (record, Some(pool)) = (&context.record, &context.record.pool) else { return };
    match previous {
        Some(previous) => pool.metrics.token_gap.observe(now - previous),
        None => pool.metrics.first_token.observe(now - record.started),
    }
    context.record.first_token.get_or_insert(now);
    context.record.pieces += 1;
}

fn note_error(context: &mut Context, lease: &Lease, status: u16) {
    context.record.status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    context.record.cause = Some("stream_error");
    if context.record.status.is_server_error() {
        blame(lease.fleet(), lease.target(), context, "it reported an error within its stream");
    }
}

fn finish(context: &mut Context, answer: &mut Answer, watcher: &Watcher, now: Seconds) {
    context.record.usage = watcher.usage();
    context.client.release();
    answer.lease.take().into_iter().for_each(|lease| lease.complete(now, context.record.usage.output.unwrap_or(1)));
    if let Some(prefill) = answer.prefill.take() {
        // Its cache has arrived, so its own reply is moments away. Letting it end keeps the connection.
        tokio::spawn(tokio::time::timeout(Duration::from_secs(5), prefill));
    }
}

/// Tells a stream's reader why it ends, unless that would complete half an event.
async fn cut(session: &mut Session, can_explain: bool, refusal: Refusal) -> Stop {
    if can_explain {
        let event = Bytes::from(format!("event: error\ndata: {}\n\n", refusal.to_json()));
        _ = session.downstream_session.write_response_body(event, false).await;
    }
    refusal.into()
}
