//! An answer's pieces on their way. Nothing more is read until the client has taken the last one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::Context;
use super::failure::{Failure, worker_failed, worker_timed_out};
use super::legs::Answer;
use super::outlet::Outlet;
use super::watcher::Watcher;
use crate::clock::{self, Seconds};
use crate::error::Refusal;
use crate::observe::PoolMetrics;
use crate::request::Kind;

/// It borrows nothing from the request, so that it can run as a task.
pub struct Flow {
    pub answer: Answer,
    pub watcher: Watcher,
    pub first_token: Option<Seconds>,
    pub pieces: u32,
    /// When the last token came, or at first the request.
    latest: Seconds,
    /// When to give up on the next.
    due: Seconds,
    idle: Seconds,
    metrics: Option<Arc<PoolMetrics>>,
    /// Held back while logprobs are merged in.
    partial_line: Vec<u8>,
}

pub enum Break {
    ClientLeft,
    Worker(Refusal),
    Prefill(Box<Failure>),
}

impl Flow {
    pub fn new(answer: Answer, kind: Kind, context: &Context) -> Self {
        let (idle, is_good) = (context.settings.config.timeouts.idle.as_seconds(), answer.lease.is_some());
        let (kind, reply) = (if is_good { kind } else { Kind::Utility }, &answer.reply);
        Self {
            watcher: Watcher::new(kind, reply.is_event_stream, reply.ends_by_closing()),
            metrics: context.record.pool.as_ref().filter(|_| reply.is_event_stream).map(|pool| pool.metrics.clone()),
            due: answer.deadline.unwrap_or_else(|| clock::now() + idle),
            answer,
            first_token: None,
            pieces: 0,
            latest: context.record.started,
            idle,
            partial_line: Vec::new(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.answer.reply.remaining() == Some(0)
    }

    /// Passes pieces on until one ends the answer, names it or reports an error. That one is left to the caller.
    pub async fn run(&mut self, outlet: &mut impl Outlet) -> Result<Bytes, Break> {
        // One timer serves the whole answer. It is only moved when it fires, so a token costs it nothing.
        let mut timer = std::pin::pin!(tokio::time::sleep(self.patience()));
        loop {
            let Answer { reply, prefill, .. } = &mut self.answer;
            let piece = tokio::select! {
                biased;
                piece = reply.next() => piece.map_err(|error| Break::Worker(worker_failed(error)))?,
                () = outlet.closed() => return Err(Break::ClientLeft),
                outcome = async { prefill.as_mut().expect("still running").await }, if prefill.is_some() => {
                    *prefill = None;
                    let Ok(Err(failure)) = outcome else { continue };
                    return Err(Break::Prefill(failure));
                }
                () = &mut timer => {
                    if self.patience().is_zero() {
                        return Err(Break::Worker(worker_timed_out()));
                    }
                    timer.as_mut().reset(Instant::now() + self.patience());
                    continue;
                }
            };
            self.watcher.observe(&piece);
            if self.is_over() && self.watcher.awaits_done {
                return Err(Break::Worker(worker_failed("it closed the stream before the end")));
            }
            if self.is_over() || self.watcher.id.is_some() || self.watcher.error.is_some() {
                return Ok(piece);
            }
            let piece = self.accept(piece);
            if !piece.is_empty() && !outlet.write(piece).await {
                return Err(Break::ClientLeft);
            }
        }
    }

    /// Counts a piece, and gives what the client is to get for it.
    pub fn accept(&mut self, piece: Bytes) -> Bytes {
        let (now, is_last) = (clock::now(), self.is_over());
        if self.watcher.has_token || is_last {
            self.due = now + self.idle;
            self.answer.lease.iter_mut().for_each(|lease| lease.first_token(now));
        }
        if let Some(metrics) = &self.metrics
            && (self.watcher.has_token && self.answer.lease.is_some() && !piece.is_empty())
        {
            let waits = if self.pieces == 0 { &metrics.first_token } else { &metrics.token_gap };
            waits.observe(now - std::mem::replace(&mut self.latest, now));
            self.first_token.get_or_insert(now);
            self.pieces += 1;
        }
        let Some(logprobs) = &self.answer.logprobs else { return piece };
        let lines = &mut self.partial_line;
        lines.extend_from_slice(&piece);
        let whole = if is_last { lines.len() } else { memchr::memrchr(b'\n', lines).map_or(0, |at| at + 1) };
        logprobs.merge(lines.drain(..whole).as_slice(), true)
    }

    fn patience(&self) -> Duration {
        Duration::from_secs_f64((self.due - clock::now()).clamp(0.0, self.idle))
    }
}
