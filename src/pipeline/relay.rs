//! Passes an answer on to the client, from its first token to its end.

use bytes::Bytes;
use http::StatusCode;

use super::answer::Answer;
use super::downstream::Downstream;
use super::exchange::Exchange;
use super::failure::{Interruption, record_failure};
use super::pump::ResponsePump;
use super::respond;
use super::resume::{Moved, Resumable};
use super::sink::Stop;
use super::stored::STORED_RESPONSES;

impl Exchange {
    pub(super) async fn relay(
        &mut self,
        downstream: &mut impl Downstream,
        answer: Answer,
        resumable: Option<Box<Resumable>>,
        is_stored: bool,
    ) -> Result<(), Stop> {
        let started = self.account.summary.started;
        // A worker's error is only passed on, and counts for nothing.
        let is_counted = answer.lease.is_some();
        let mut pump = ResponsePump::new(
            answer,
            resumable,
            self.account.kind,
            started,
            self.timeouts(),
            self.account.metrics.as_ref(),
        );
        let mut head = pump.answer.reply.head.take().expect("an answer is relayed once");
        if !self.keep_alive.has_committed {
            self.stamp(&mut head);
            downstream.write_head(head, pump.answer.length()).await?;
        }
        loop {
            let outcome;
            (pump, outcome) = downstream.run(pump).await?;
            let outcome = outcome.map(|chunk| self.take_note(&mut pump, chunk, is_stored));
            if is_counted {
                self.account.progress = pump.progress();
            }
            self.account.summary.first_token = pump.first_token.map(|at| at - started);
            self.account.summary.chunks = pump.chunks;
            match outcome {
                Ok(chunk) if pump.is_over() => {
                    self.settle();
                    return downstream.finish(chunk).await;
                }
                Ok(chunk) if chunk.is_empty() => {}
                Ok(chunk) => downstream.write(chunk).await?,
                Err(Interruption::Failed(failure)) => {
                    let refusal = self.fail(&failure);
                    match Box::pin(self.move_stream(downstream, &mut pump, Some(&failure))).await? {
                        Moved::Elsewhere => continue,
                        Moved::Concluded(ending) => {
                            let ending = pump.accept(ending);
                            pump.complete();
                            self.account.progress = pump.progress();
                            self.settle();
                            return downstream.finish(ending).await;
                        }
                        Moved::Nowhere => {}
                    }
                    let event = respond::cut_event(&pump, downstream.head().version, &refusal);
                    drop(pump);
                    if let Some(event) = event {
                        _ = Box::pin(downstream.write(event)).await;
                    }
                    return Err(refusal.into());
                }
                Err(Interruption::Drained) => _ = Box::pin(self.move_stream(downstream, &mut pump, None)).await?,
                Err(Interruption::Stopped(stop)) => return Err(stop),
            }
        }
    }

    /// Acts on a chunk before the client sees it, so that its next request finds the id known.
    fn take_note(&mut self, pump: &mut ResponsePump, chunk: Bytes, is_stored: bool) -> Bytes {
        let summary = &mut self.account.summary;
        if let Some(id) = pump.inspector.id.take().filter(|_| is_stored) {
            STORED_RESPONSES.remember(&id, summary, self.handling.background.is_some(), &self.settings.config.limits);
            if let Some(background) = &mut self.handling.background {
                *background = id.into();
            }
        }
        if let Some(error) = pump.inspector.error.take()
            && pump.answer.reply.status.is_success()
            && summary.cause.replace("stream_error").is_none()
        {
            // The client gets the worker's own event. The target must not look quick for having failed.
            pump.answer.lease = None;
            pump.start_redacting();
            summary.status = error.status().unwrap_or(StatusCode::BAD_GATEWAY);
            if let Some(fleet) = &self.account.fleet
                && error.status().is_some_and(|status| status.is_server_error())
            {
                let detail = "it reported an error within its stream";
                record_failure(fleet, &pump.answer.target, self.health(), detail);
            }
        }
        let chunk = pump.accept(chunk);
        if pump.is_over() {
            pump.complete();
        }
        chunk
    }
}
