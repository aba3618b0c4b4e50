//! An inference request from its body to its answer: ask the scheduler, send the legs, and retry until one answers.

use std::sync::Arc;

use pingora_proxy::Session;
use tokio::sync::oneshot;

use super::failure::{Cause, Failure, blame};
use super::legs::{Answer, Legs};
use super::respond::client_left;
use super::{Context, Proxy, Stop, body, stored};
use crate::clock;
use crate::control::ServedPool;
use crate::engine::plan::Plan;
use crate::error::Refusal;
use crate::policy::RoutingRequest;
use crate::request::route::stored_response_id;
use crate::request::{Kind, Request, Route};
use crate::scheduler::Placement;

/// A request in search of a worker.
pub struct Search {
    routing: RoutingRequest,
    /// The pool that it is bound to, whatever its model.
    pool: Option<Arc<str>>,
}

impl Proxy {
    pub(super) async fn infer(
        &self,
        session: &mut Session,
        context: &mut Context,
        route: &'static Route,
    ) -> Result<(), Stop> {
        let request = body::read_request(session, context, route).await?;
        let head = session.req_header();
        let follows = request.string("previous_response_id").filter(|_| route.kind == Kind::Responses);
        let fetches = stored_response_id(&head.method, head.uri.path());
        let holder = match follows.as_deref().or(fetches) {
            Some(id) => Box::pin(self.holder_of(id, head, context)).await?,
            None => None,
        };
        let (pool, worker) = holder.map(|holder| (holder.pool, holder.worker)).unzip();
        if !context.settings.tokenizers.is_empty()
            && let Ok(served) = self.pool_for(&request, pool.as_deref())
            && let Some(tokenizer) = context.settings.tokenizer(&served.pool)
        {
            Box::pin(tokenizer.read_aside(&request, &served.models)).await;
        }
        // Any sooner, this would settle the prompt's hashes before the tokenizer could.
        context.record.arrival.iter_mut().for_each(|arrival| arrival.note_prompt(&request));
        let mut search = self.search(request, pool).map_err(|refusal| fetches.map_or(refusal, stored::not_found))?;
        search.routing.worker = worker;
        // The search holds the body, and ends with the last moment at which a retry could need it.
        let answer = self.find_answer(session, context, search).await?;
        self.relay(session, context, answer, route).await
    }

    pub(super) fn search(&self, request: Arc<Request>, pool: Option<Arc<str>>) -> Result<Search, Refusal> {
        let routing = self.pool_for(&request, pool.as_deref())?.pool.routing(request, clock::now());
        Ok(Search { routing, pool })
    }

    async fn find_answer(
        &self,
        session: &mut Session,
        context: &mut Context,
        mut search: Search,
    ) -> Result<Answer, Stop> {
        let settings = context.settings.clone();
        let (retries, timeouts) = (&settings.config.retries, &settings.config.timeouts);
        let mut last_failure = None::<Failure>;
        let mut suspects = Vec::new();
        loop {
            let (served, placement) = match (self.place(session, context, &search).await, last_failure.take()) {
                // With nowhere else to go, the client is better served by the real cause.
                (Err(Stop::Refused(_)), Some(failure)) => return Answer::of_failure(failure),
                (placed, _) => placed?,
            };
            let (request, fleet) = (&search.routing.request, &served.pool.state.fleet);
            if search.routing.attempt == 1 {
                served.retries.earn(retries.budget);
            }
            let prefill = placement.prefill.as_ref().map(|lease| lease.target());
            let plan = Plan::new(
                request,
                context.client.is_trusted(),
                served.pool.connector,
                prefill,
                placement.main.target(),
            )?;
            let patience = if request.stream { timeouts.first_byte } else { timeouts.whole_answer };
            let legs = Legs::new(session.req_header(), context, &served, request, (plan, placement));
            let failure = tokio::select! {
                biased;
                outcome = legs.send(patience.0) => match outcome {
                    Ok(answer) => {
                        // A 5xx may be the request's own fault. It counts once another target has done better.
                        suspects.iter().for_each(|target| blame(fleet, target, context, "it answered with a server error"));
                        return Ok(answer);
                    }
                    Err(failure) => *failure,
                },
                stop = client_left(session) => return Err(stop),
            };

            for target in &failure.targets {
                search.routing.tried.push(target.id);
                match &failure.cause {
                    Cause::Broken(refusal) | Cause::Unreached(refusal) => {
                        blame(fleet, target, context, &refusal.message)
                    }
                    Cause::Status(_) | Cause::Reported(_) => suspects.push(target.clone()),
                }
                if let Cause::Unreached(_) = failure.cause {
                    // A worker's ranks all sit behind the one port.
                    search.routing.tried.extend(served.pool.targets_of(target.worker.url()).iter().map(|rank| rank.id));
                }
            }
            let is_affordable = || matches!(failure.cause, Cause::Unreached(_)) || served.retries.spend();
            if !(failure.is_retryable() && search.routing.attempt < retries.attempts.get() && is_affordable()) {
                return Answer::of_failure(failure);
            }
            search.routing.attempt += 1;
            last_failure = Some(failure);
        }
    }

    /// Gets a target for each leg, waiting in the queue if the script says so.
    pub(super) async fn place(
        &self,
        session: &mut Session,
        context: &mut Context,
        Search { routing, pool }: &Search,
    ) -> Result<(Arc<ServedPool>, Placement), Stop> {
        let mut served = self.pool_for(&routing.request, pool.as_deref())?;
        context.record.routed(&served);
        let mut outcome = served.pool.submit(routing, clock::now());
        let placement = loop {
            if let Some(outcome) = outcome {
                break outcome?;
            }
            let ((deliver, delivery), since) = (oneshot::channel(), clock::now());
            let _ticket = served.pool.wait(routing.clone(), since, Box::new(|outcome| _ = deliver.send(outcome)));
            // An upload that is passed through is still being sent, and cannot be watched.
            let is_read = session.is_body_done();
            let delivered = tokio::select! {
                biased;
                delivered = delivery => Ok(delivered.ok()),
                stop = client_left(session), if is_read => Err(stop),
            };
            context.record.queued += clock::now() - since;
            // A reload may have moved the model to another pool meanwhile.
            let former = std::mem::replace(&mut served, self.pool_for(&routing.request, pool.as_deref())?);
            context.record.routed(&served);
            outcome = delivered?.filter(|_| served.pool.state.is(&former.pool.state));
        };
        context.record.placed(&placement);
        Ok((served, placement))
    }

    fn pool_for(&self, request: &Request, bound: Option<&str>) -> Result<Arc<ServedPool>, Refusal> {
        let snapshot = self.gateway.snapshot.load();
        match bound {
            Some(name) => snapshot.pool(name).ok_or_else(|| Refusal::unavailable("no_worker", "Its pool is gone.")),
            None => snapshot.pool_for(request.model.as_deref()),
        }
        .cloned()
    }
}
