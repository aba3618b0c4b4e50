//! Moves an answer's chunks to the client. Nothing more is read until the client has taken the last one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::account::Progress;
use super::answer::Answer;
use super::editor::Editor;
use super::failure::{Cause, Failure, Fault, Interruption};
use super::inspector::ResponseInspector;
use super::redact::Redactor;
use super::resume::{Resumable, Sighting};
use super::sink::{BodySink, COMMENT, Stop};
use crate::clock::{self, Seconds};
use crate::config::Timeouts;
use crate::observe::{PoolMetrics, Usage};
use crate::request::{BYTES_PER_TOKEN, Kind};
use crate::upstream::Reply;

/// How long prefill's reply may trail the answer. Letting it end keeps its connection.
const PREFILL_LINGER: Duration = Duration::from_secs(5);

/// A line that is longer than this is passed on unedited, so that it cannot fill the memory.
const MAX_LINE: usize = 64 << 20;

/// A pump borrows nothing from its request, so that it can run as a task.
pub struct ResponsePump {
    pub(super) answer: Answer,
    /// What the client gets of a resumable stream, and so what the inspector sees, has been through its rewriter.
    pub(super) resumable: Option<Box<Resumable>>,
    pub(super) inspector: ResponseInspector,
    editor: Option<Box<Editor>>,
    /// When a stream's first token came, and the chunks that had tokens.
    pub(super) first_token: Option<Seconds>,
    pub(super) chunks: u32,
    /// The size of the answer so far.
    bytes: usize,
    is_complete: bool,
    /// When the last token came, or at first the request.
    latest: Seconds,
    /// When to give up on the next.
    due: Seconds,
    idle: Seconds,
    /// When the client last got anything, and how long a stream may leave it without.
    pub(super) written: Seconds,
    keep_alive: Option<Seconds>,
    metrics: Option<Arc<PoolMetrics>>,
    /// Set once the stream has reported an error, which may quote the request over any number of chunks.
    redactor: Option<Box<Redactor>>,
    /// The line that is held back while lines are being edited.
    partial_line: Vec<u8>,
}

impl ResponsePump {
    pub(super) fn new(
        mut answer: Answer,
        resumable: Option<Box<Resumable>>,
        kind: Kind,
        started: Seconds,
        timeouts: &Timeouts,
        metrics: Option<&Arc<PoolMetrics>>,
    ) -> Box<Self> {
        let editor = answer.editor.take();
        let reply = &answer.reply;
        let now = clock::now();
        let idle = timeouts.idle.as_seconds();
        let kind = if reply.status.is_success() { kind } else { Kind::Utility };
        Box::new(Self {
            inspector: ResponseInspector::new(
                kind,
                reply.is_event_stream,
                reply.ends_by_closing() && resumable.is_none(),
            ),
            metrics: metrics.filter(|_| reply.is_event_stream).cloned(),
            due: answer.deadline.unwrap_or(now + idle),
            written: now,
            keep_alive: reply.is_event_stream.then(|| timeouts.keep_alive.as_seconds()),
            answer,
            resumable,
            editor,
            bytes: 0,
            is_complete: false,
            first_token: None,
            chunks: 0,
            latest: started,
            idle,
            redactor: None,
            partial_line: Vec::new(),
        })
    }

    /// Passes chunks on until one ends the answer, names it or reports an error. That one is left to the caller.
    pub async fn run(&mut self, sink: &mut impl BodySink) -> Result<Bytes, Interruption> {
        // One timer serves the whole answer. It is only moved when it fires, so a token costs it nothing.
        let mut timer = std::pin::pin!(tokio::time::sleep(self.time_left()));
        loop {
            let Answer { reply, prefill, .. } = &mut self.answer;
            let chunk = tokio::select! {
                biased;
                chunk = next_chunk(reply, &mut self.resumable) => chunk.map_err(|cause| self.failure(cause))?,
                () = sink.closed() => return Err(Stop::ClientLeft.into()),
                outcome = async { prefill.as_mut().expect("still running").await }, if prefill.is_some() => {
                    *prefill = None;
                    let Ok(Err(failure)) = outcome else { continue };
                    return Err(late(failure).into());
                }
                () = &mut timer => {
                    Box::pin(self.tick(sink)).await?;
                    timer.as_mut().reset(Instant::now() + self.time_left());
                    continue;
                }
            };
            self.inspector.observe(&chunk);
            if self.is_over() && self.inspector.awaits_done {
                return Err(self.failure(Cause::broken("it closed the stream before the end")));
            }
            if self.is_over() || self.inspector.id.is_some() || self.inspector.error.is_some() {
                return Ok(chunk);
            }
            let chunk = self.accept(chunk);
            if !chunk.is_empty() {
                sink.write(chunk).await?;
            }
        }
    }

    /// Does whatever has fallen due.
    async fn tick(&mut self, sink: &mut impl BodySink) -> Result<(), Interruption> {
        let now = clock::now();
        if now >= self.due {
            return Err(self.failure(Cause::timed_out()));
        }
        match self.resumable.as_mut().and_then(|resumable| resumable.look(&self.answer.target, now)) {
            Some(Sighting::Dead) => return Err(self.failure(Cause::out_of_reach())),
            Some(Sighting::Drained) => return Err(Interruption::Drained),
            None => {}
        }
        if self.keep_alive.is_some_and(|interval| now >= self.written + interval) {
            self.written = now;
            if self.inspector.is_between_events() {
                sink.write(COMMENT).await?;
            }
        }
        Ok(())
    }

    pub(super) fn is_over(&self) -> bool {
        self.answer.reply.remaining() == Some(0)
            && self.resumable.as_ref().is_none_or(|resumable| resumable.rewriter.broken().is_none())
    }

    /// Takes the rest of the stream from another answer, and hangs up on the last.
    pub(super) fn go_on_with(&mut self, answer: Answer) {
        self.answer = answer;
        self.extend_deadline();
    }

    pub(super) fn extend_deadline(&mut self) {
        self.due = clock::now() + self.idle;
    }

    /// Counts a chunk, and gives what the client is to get for it.
    pub(super) fn accept(&mut self, chunk: Bytes) -> Bytes {
        let now = clock::now();
        let is_last = self.is_over();
        if !chunk.is_empty() {
            self.written = now;
        }
        if self.inspector.has_token || is_last {
            self.due = now + self.idle;
            if let Some(lease) = &mut self.answer.lease {
                lease.first_token(now);
                lease.heartbeat(now);
            }
        }
        if let Some(metrics) = &self.metrics
            && (self.inspector.has_token && self.answer.lease.is_some() && !chunk.is_empty())
        {
            let waits = if self.chunks == 0 { &metrics.first_token } else { &metrics.token_gap };
            waits.observe(now - std::mem::replace(&mut self.latest, now));
            self.first_token.get_or_insert(now);
            self.chunks += 1;
        }
        self.bytes += chunk.len();
        let has_editor = self.editor.is_some() && self.answer.reply.is_event_stream;
        if !has_editor && self.answer.logprobs.is_none() && self.redactor.is_none() {
            return chunk;
        }
        self.edit_lines(chunk)
    }

    /// Takes what the gateway added to the request out of the rest of the stream.
    pub(super) fn start_redacting(&mut self) {
        if let Some(added) = self.answer.added.take() {
            self.redactor = Redactor::new(&added).map(Box::new);
        }
    }

    /// The lines that `chunk` completes.
    fn whole_lines(&mut self, chunk: Bytes) -> Bytes {
        let unfinished = match memchr::memrchr(b'\n', &chunk) {
            _ if self.is_over() || self.partial_line.len() > MAX_LINE => 0,
            Some(line_end) => chunk.len() - line_end - 1,
            None => chunk.len() + self.partial_line.len(),
        };
        if unfinished == 0 && self.partial_line.is_empty() {
            return chunk;
        }
        self.partial_line.extend_from_slice(&chunk);
        if unfinished == self.partial_line.len() {
            return Bytes::new();
        }
        let rest = self.partial_line.split_off(self.partial_line.len() - unfinished);
        std::mem::replace(&mut self.partial_line, rest).into()
    }

    fn edit_lines(&mut self, chunk: Bytes) -> Bytes {
        let mut lines = self.whole_lines(chunk);
        if let Some(editor) = &mut self.editor {
            lines = editor.lines(&lines);
        }
        if let Some(logprobs) = &self.answer.logprobs {
            lines = logprobs.merge(&lines, true);
        }
        if let Some(redactor) = &self.redactor {
            lines = redactor.body(&lines);
        }
        lines
    }

    /// The counts that the workers have reported so far.
    fn usage(&self) -> Usage {
        let rewritten = self.resumable.as_ref().map(|resumable| resumable.rewriter.usage());
        let read = || self.editor.as_ref().map_or_else(|| self.inspector.usage(), |editor| editor.meter.usage());
        rewritten.filter(|usage| usage.output.is_some()).unwrap_or_else(read)
    }

    /// How far the answer has got, which is also what its tenant's share is charged if it ends here.
    pub(super) fn progress(&mut self) -> Progress {
        let reported = self.usage();
        let uncounted_output = match &self.editor {
            _ if !self.answer.reply.is_event_stream => (self.bytes / BYTES_PER_TOKEN) as u64,
            Some(editor) if self.resumable.is_none() || reported.output.is_none() => editor.meter.uncounted_events,
            _ if reported.output.is_none() => self.chunks.into(),
            _ => 0,
        };
        if let Some(lease) = &mut self.answer.lease {
            lease.served(reported.prompt, Some(reported.output.unwrap_or(0) + uncounted_output));
        }
        Progress::Answered { reported, uncounted_output, is_whole: self.is_complete }
    }

    /// Gives the load back for an answer that is whole.
    pub(super) fn complete(&mut self) {
        self.is_complete = self.answer.lease.is_some();
        let rewriter = self.resumable.as_ref().map(|resumable| &resumable.rewriter);
        let usage = self.usage();
        // A worker that has continued an answer had another prompt, and generated only the rest.
        let own = match rewriter.filter(|rewriter| rewriter.has_prefix()) {
            Some(rewriter) => Usage { output: Some(rewriter.leg_tokens()), ..Usage::default() },
            None => usage,
        };
        if let Some(mut lease) = self.answer.lease.take() {
            lease.served(own.prompt, None);
            if let Some((prompt, cached)) = own.prompt.zip(own.cached) {
                lease.saw_usage(prompt, cached);
            }
            // A stream that reports no usage has about a token in each chunk.
            lease.complete(clock::now(), own.output.unwrap_or(self.chunks.max(1).into()));
        }
        if let Some(prefill) = self.answer.prefill.take() {
            tokio::spawn(tokio::time::timeout(PREFILL_LINGER, prefill));
        }
    }

    /// A worker's error that breaks off is not held against it once more.
    fn failure(&self, cause: Cause) -> Interruption {
        let targets = self.answer.lease.iter().map(|lease| lease.target().clone()).collect();
        Box::new(Failure { targets, cause }).into()
    }

    fn time_left(&self) -> Duration {
        let next = self.keep_alive.map_or(self.due, |interval| self.due.min(self.written + interval));
        let next = self.resumable.as_ref().map_or(next, |resumable| next.min(resumable.next_look()));
        Duration::from_secs_f64((next - clock::now()).clamp(0.0, self.idle))
    }
}

/// Safe to cancel.
async fn next_chunk(reply: &mut Reply, resumable: &mut Option<Box<Resumable>>) -> Result<Bytes, Cause> {
    match resumable {
        Some(resumable) => resumable.next(reply).await,
        None => reply.next().await.map_err(Cause::broken),
    }
}

/// Decode's answer has shown the request to be sound, so prefill's server error is its own.
fn late(mut failure: Box<Failure>) -> Box<Failure> {
    if failure.fault() == Fault::Unproven {
        failure.cause = Cause::Broken(failure.cause.refusal());
    }
    failure
}
