//! Gets the rest of a stream from another worker, through the queue and the retries that any request has.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::transcript::Point;
use super::{Break, Lookout, Moved, Resumable, Rewriter, feed};
use crate::clock;
use crate::engine::resume::Dialect;
use crate::fleet::Target;
use crate::pipeline::answer::Answer;
use crate::pipeline::downstream::Downstream;
use crate::pipeline::exchange::Exchange;
use crate::pipeline::failure::{Cause, Failure};
use crate::pipeline::pump::ResponsePump;
use crate::pipeline::retry::Retries;
use crate::pipeline::search::{self, Search, with_body};
use crate::pipeline::sink::Stop;
use crate::throttle::throttled;

/// The moves that failures may cause. A stream that goes on failing may be what fails its workers.
const MAX_MOVES: u32 = 3;

/// What has come of asking for the answer from one point on.
enum Continuation {
    Joined(Box<(Answer, Rewriter)>),
    Misfit,
    Failed(Box<Failure>),
    Unavailable,
}

impl Exchange {
    /// Moves a stream after a `failure`, or without one because its worker drains. Such a worker keeps the stream
    /// until another has taken it.
    pub(in crate::pipeline) async fn move_stream(
        &mut self,
        downstream: &mut impl Downstream,
        pump: &mut ResponsePump,
        failure: Option<&Failure>,
    ) -> Result<Moved, Stop> {
        let Some(resumable) = &mut pump.resumable else { return Ok(Moved::Nowhere) };
        let mut lost = Vec::new();
        if let Some(failure) = failure {
            close(&mut pump.answer);
            if let Some(ending) = resumable.rewriter.conclusion() {
                return Ok(Moved::Concluded(ending));
            }
            lost.clone_from(&failure.targets);
            resumable.failures += 1;
        }
        resumable.lookout.follows_drain = false;
        self.keep_alive.restart(pump.written);

        let mut points = resumable.rewriter.points().into_iter().peekable();
        while let Some(point) = points.peek().filter(|_| resumable.failures <= MAX_MOVES) {
            match self.continue_from(downstream, resumable, *point, &lost).await? {
                Continuation::Joined(joined) => {
                    let (answer, rewriter) = *joined;
                    let (from, to) = (pump.answer.target.worker.url(), answer.target.worker.url());
                    throttled!(info, "a stream has moved from {from} to {to}");
                    resumable.rewriter = rewriter;
                    resumable.lookout = Lookout::new(self.pipeline.gateway.clone(), resumable.pool.clone());
                    self.account.summary.resumes += 1;
                    pump.go_on_with(answer);
                    return Ok(Moved::Elsewhere);
                }
                Continuation::Misfit => _ = points.next(),
                Continuation::Failed(failure) => {
                    self.fail(&failure);
                    lost.extend(failure.targets);
                    resumable.failures += 1;
                }
                Continuation::Unavailable => break,
            }
        }
        // The time that this took is not the old worker's silence.
        pump.extend_deadline();
        Ok(Moved::Nowhere)
    }

    async fn continue_from(
        &mut self,
        downstream: &mut impl Downstream,
        resumable: &Resumable,
        point: Point,
        lost: &[Target],
    ) -> Result<Continuation, Stop> {
        let Some((mut search, mut rewriter)) = self.search_from(resumable, point).await else {
            return Ok(Continuation::Unavailable);
        };
        let mut retries = Retries::of_move(lost, &mut search);
        let mut answer = loop {
            // Each time, since a search that starts over forgets what it has ruled out.
            let workers = search.served.pool.workers.clone();
            for worker in workers.iter().filter(|worker| !rewriter.terms().suit(Dialect::of(worker))) {
                search.avoid_worker(worker.url());
            }
            match self.try_once(downstream, &mut search, &mut retries, Some(&mut rewriter)).await {
                Ok(Some(answer)) => break answer,
                Ok(None) => {}
                Err(Stop::Refused(_)) => return Ok(Continuation::Unavailable),
                Err(Stop::ClientLeft) => return Err(Stop::ClientLeft),
            }
        };
        if answer.lease.is_none() {
            // A worker may refuse a prefix, and still take the request from an earlier point.
            let is_refused = answer.reply.status.is_client_error() && rewriter.has_prefix();
            return Ok(if is_refused { Continuation::Misfit } else { Continuation::Unavailable });
        }
        if !resumable.follows(&answer) {
            return Ok(Continuation::Misfit);
        }
        let idle = self.timeouts().idle.0;
        Ok(match self.keep_alive.during(downstream, &self.client, join(&mut rewriter, &mut answer, idle)).await? {
            Ok(true) => Continuation::Joined(Box::new((answer, rewriter))),
            Ok(false) => Continuation::Misfit,
            Err(cause) => Continuation::Failed(Failure::of(&answer.target, cause)),
        })
    }

    /// `None` if the body was not kept, the pool is gone, or its retry budget is spent.
    async fn search_from(&self, resumable: &Resumable, point: Point) -> Option<(Search, Rewriter)> {
        let (original, _) = resumable.kept.as_ref()?;
        let (body, rewriter) = resumable.rewriter.continued(original, point)?;
        let request = Arc::new(with_body(original, body).ok()?);
        let served = search::pool_for(&self.pipeline.gateway, &request, Some(&resumable.pool), &[]).ok()?;
        if !served.retries.spend() {
            return None;
        }
        let bound = Some(resumable.pool.clone());
        Some((Search::start(&self.settings, self.client.is_trusted(), served, request, bound).await.ok()?, rewriter))
    }
}

/// Hangs up on an answer's workers, and gives their load back.
fn close(answer: &mut Answer) {
    answer.reply.replace_body(Bytes::new());
    answer.lease = None;
    answer.prefill = None;
}

/// Reads a continuation until it is known whether it follows from what the client has.
async fn join(rewriter: &mut Rewriter, answer: &mut Answer, idle: Duration) -> Result<bool, Cause> {
    while !rewriter.is_joined() {
        match rewriter.broken() {
            Some(Break::Misfit) => return Ok(false),
            Some(Break::Failed(detail)) => return Err(Cause::broken(detail)),
            None => {}
        }
        tokio::time::timeout(idle, feed(rewriter, &mut answer.reply)).await.map_err(|_| Cause::timed_out())??;
        if let Some(lease) = &mut answer.lease {
            lease.heartbeat(clock::now());
        }
    }
    Ok(true)
}
