//! One request from its head to its summary: admit, prepare, route, attempt, respond.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::StatusCode;
use pingora::http::RequestHeader;

use super::account::Account;
use super::answer::Answer;
use super::client::Client;
use super::dispatch::Dispatch;
use super::downstream::Downstream;
use super::failure::{Failure, Fault, Interruption, record_failure};
use super::keep_alive::KeepAlive;
use super::pump::ResponsePump;
use super::quarantine::Quarantine;
use super::resume::{self, Moved, Resumable, Rewriter};
use super::retry::Retries;
use super::route::{self, Search};
use super::sink::Stop;
use super::stored::{self, STORED_RESPONSES};
use super::watchdog::Alarm;
use super::{outage, respond};
use crate::clock::{self, Seconds};
use crate::config::Timeouts;
use crate::control::{Gateway, ServedPool, Settings};
use crate::engine::plan;
use crate::error::Refusal;
use crate::observe::DemandToken;
use crate::request::route::stored_response_id;
use crate::request::{Kind, Request};
use crate::scheduler::Placement;

/// What all exchanges share.
pub struct Pipeline {
    pub(super) gateway: Arc<Gateway>,
    quarantine: Quarantine,
}

pub struct Exchange {
    pub(super) pipeline: Arc<Pipeline>,
    /// The settings as they were when the request arrived. Each decision reads the current snapshot instead.
    pub(super) settings: Arc<Settings>,
    pub(super) client: Client,
    pub(super) account: Account,
    pub(super) keep_alive: KeepAlive,
    demand: Option<DemandToken>,
}

impl Pipeline {
    pub fn new(gateway: Arc<Gateway>) -> Arc<Self> {
        Arc::new(Self { gateway, quarantine: Quarantine::default() })
    }

    pub fn begin(self: &Arc<Self>) -> Exchange {
        let settings = self.gateway.snapshot.load().settings.clone();
        Exchange {
            pipeline: self.clone(),
            settings,
            client: Client::unknown(),
            account: Account::open(),
            keep_alive: KeepAlive::default(),
            demand: None,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.gateway.stopping.load(Ordering::Relaxed)
    }
}

/// The stages, in their order.
impl Exchange {
    /// Finds the request's pool, and refuses what no worker there could be sent.
    pub async fn route(&mut self, head: &RequestHeader, request: Arc<Request>) -> Result<Search, Refusal> {
        let gateway = &self.pipeline.gateway;
        if let Some(model) = &request.model
            && gateway.snapshot.load().is_unknown(model)
        {
            Box::pin(gateway.look_for_model(model)).await;
        }
        let follows = request.string("previous_response_id").filter(|_| request.route.kind == Kind::Responses);
        let fetches = stored_response_id(&head.method, head.uri.path());
        let holder = match follows.as_deref().or(fetches) {
            Some(id) => Box::pin(STORED_RESPONSES.holder_of(id, &request, &self.client, gateway)).await?,
            None => None,
        };
        let (bound, worker) = holder.map(|holder| (holder.pool, holder.worker)).unzip();
        let served = route::pool_for(gateway, &request, bound.as_deref(), &[]);
        let served = served.map_err(|refusal| fetches.map_or(refusal, stored::not_found))?;
        self.routed(&served);
        plan::validate(&request, self.client.is_trusted(), served.pool.disaggregated)?;
        if let Some(tokenizer) = self.settings.tokenizer(&served.pool) {
            Box::pin(tokenizer.read_aside(&request, &served.models)).await;
        }
        if self.settings.destinations.as_ref().is_some_and(|to| to.recording.is_some()) {
            self.account.record_prompt(&request);
        }
        let mut search = Search::new(served, request, bound);
        search.routing.worker = worker;
        Ok(search)
    }

    pub(super) fn routed(&mut self, served: &ServedPool) {
        self.account.routed(served);
        let token = &served.metrics.demand_token;
        if !self.demand.as_ref().is_some_and(|held| Arc::ptr_eq(held, token)) {
            self.demand = Some(token.clone());
        }
    }

    /// Picks targets, sends each its leg with the rank and bootstrap fields injected, and relays the answer. It goes
    /// round again for as long as a failure can be hidden from the client.
    pub async fn attempt(&mut self, downstream: &mut impl Downstream, mut search: Search) -> Result<(), Stop> {
        let kind = search.request().route.kind;
        let is_stored = search.request().body.get("store").is_none_or(|store| store.is_true());
        if search.request().stream && search.request().route.generates() {
            self.keep_alive = KeepAlive::every(self.timeouts().keep_alive.as_seconds(), search.routing.arrived);
        }
        let mut retries = Retries::new(self.pipeline.quarantine.strikes_of(search.request()));
        let mut resumable = None;
        if search.served.pool.resumes {
            resumable = Resumable::of(&search, &self.pipeline.gateway, &self.settings.config.limits);
        }
        let answer = loop {
            let rewriter = resumable.as_mut().map(|resumable| &mut resumable.rewriter);
            match self.try_once(downstream, &mut search, &mut retries, rewriter).await {
                Ok(Some(answer)) => break answer,
                Ok(None) => {}
                Err(Stop::Refused(refusal)) if self.keep_alive.has_committed => {
                    _ = Box::pin(downstream.write(respond::error_event(&refusal.to_json()))).await;
                    return Err(refusal.into());
                }
                Err(stop) => return Err(stop),
            }
        };
        // The client is about to get a token, after which there is no retry. So the body can go.
        drop((search, retries));
        if self.keep_alive.has_committed && !(answer.reply.is_event_stream && answer.reply.status.is_success()) {
            return Err(Box::pin(end_with_reply(downstream, answer)).await.into());
        }
        let resumable = resumable.filter(|resumable| resumable.follows(&answer));
        self.relay(downstream, answer, resumable, kind, is_stored).await
    }

    /// Gives the answer that the client is to get, or `None` if the search is ready for another attempt.
    /// The worker is asked for what a `rewriter` needs of its stream.
    pub(super) async fn try_once(
        &mut self,
        downstream: &mut impl Downstream,
        search: &mut Search,
        retries: &mut Retries,
        rewriter: Option<&mut Rewriter>,
    ) -> Result<Option<Answer>, Stop> {
        let _turn = match &retries.strikes {
            Some(strikes) => {
                strikes.check()?;
                let turn = self.pipeline.quarantine.turn();
                Some(Box::pin(self.keep_alive.during(downstream, &self.client, turn)).await?)
            }
            None => None,
        };
        let placed = match retries.reserved.take() {
            Some(placement) => Ok(*placement),
            None => self.place(downstream, search).await,
        };
        self.routed(&search.served);
        let placement = match (placed, retries.last.take()) {
            (Err(Stop::Refused(_)), Some(failure)) => {
                return Box::pin(self.give_up(downstream, *failure, search, retries)).await;
            }
            (placed, _) => placed?,
        };
        let Pipeline { gateway, quarantine, .. } = &*self.pipeline;
        if let Some(strikes) = &retries.strikes {
            quarantine.check_risk(strikes, search, &placement)?;
        }
        self.account.placed(&placement);

        let config = &self.settings.config;
        if search.routing.attempt == 1 {
            search.served.retries.earn(config.retries.budget);
        }
        let timeout = if search.request().stream { config.timeouts.first_byte } else { config.timeouts.whole_answer };
        let dispatch = {
            let worker = &placement.main.target().worker;
            let edited = rewriter.map(|rewriter| resume::address(search, worker, rewriter)).transpose()?.flatten();
            Dispatch::new(downstream.head(), &self.client, edited.as_ref().unwrap_or(search), placement)?
        };
        let watchdog = dispatch.watchdog(timeout.as_seconds());
        let outcome = {
            let mut sending = pin!(dispatch.send(&watchdog.prefilled));
            tokio::select! {
                biased;
                sent = &mut sending => sent.map_err(Alarm::Failed),
                () = downstream.closed() => return Err(Stop::ClientLeft),
                () = watchdog.grace(self.keep_alive.due) => {
                    let watched = async {
                        tokio::select! {
                            biased;
                            sent = sending => sent.map_err(Alarm::Failed),
                            alarm = watchdog.watch(gateway, search, retries.may_move(search, config)) => Err(alarm),
                        }
                    };
                    Box::pin(self.keep_alive.during(downstream, &self.client, watched)).await?
                }
            }
        };
        match outcome {
            Ok(answer) => {
                retries.succeeded(&config.health);
                quarantine.acquit(search.request());
                Ok(Some(Answer { deadline: Some(watchdog.deadline), ..answer }))
            }
            Err(alarm) => Box::pin(self.recover(downstream, alarm, watchdog.sent, search, retries)).await,
        }
    }

    /// Readies the search for another attempt after one that was `sent` then, or gives the worker's error to pass on.
    async fn recover(
        &mut self,
        downstream: &mut impl Downstream,
        alarm: Alarm,
        sent: Seconds,
        search: &mut Search,
        retries: &mut Retries,
    ) -> Result<Option<Answer>, Stop> {
        let failure = match alarm {
            Alarm::Failed(failure) => failure,
            Alarm::Moved(elsewhere) => {
                *search = elsewhere.0;
                retries.moved(elsewhere.1);
                return Ok(None);
            }
        };
        self.fail(&failure);
        let is_suspect = retries.has_seen_a_crash || retries.strikes.is_some();
        // The client is not watched here, since a request that crashes workers must be found out even if it has left.
        retries.note(self.pipeline.quarantine.investigate(&failure, search, sent, is_suspect).await)?;
        match retries.retry(failure, search, &self.settings.config) {
            Ok(()) => Ok(None),
            Err(failure) => self.give_up(downstream, *failure, search, retries).await,
        }
    }

    /// Gives the last failure to pass on, unless the request is to wait for its workers to come back.
    async fn give_up(
        &mut self,
        downstream: &mut impl Downstream,
        failure: Failure,
        search: &mut Search,
        retries: &mut Retries,
    ) -> Result<Option<Answer>, Stop> {
        if matches!(failure.fault(), Fault::Worker | Fault::Unproven)
            && let Some(lost) = retries.take_lost(&self.settings.config)
        {
            let verdict = outage::calls_for_a_new_search(&self.pipeline.gateway, search, &lost, retries.takes_survivor);
            if self.keep_alive.during(downstream, &self.client, verdict).await? {
                search.routing.tried.clear();
                return Ok(None);
            }
        }
        Ok(Some(Answer::of_failure(failure)?))
    }

    /// Gets a target for each leg, waiting in the queue if the script says so.
    pub(super) async fn place(
        &mut self,
        downstream: &mut impl Downstream,
        search: &mut Search,
    ) -> Result<Placement, Stop> {
        let gateway = &self.pipeline.gateway;
        if let Some(outcome) = search.submit(gateway) {
            return Ok(outcome?);
        }
        let since = clock::now();
        let waited = Box::pin(self.keep_alive.during(downstream, &self.client, search.wait(gateway))).await;
        self.account.summary.queued += clock::now() - since;
        Ok(waited??)
    }

    async fn relay(
        &mut self,
        downstream: &mut impl Downstream,
        answer: Answer,
        resumable: Option<Box<Resumable>>,
        kind: Kind,
        is_stored: bool,
    ) -> Result<(), Stop> {
        let started = self.account.summary.started;
        let mut pump =
            ResponsePump::new(answer, resumable, kind, started, self.timeouts(), self.account.metrics.as_ref());
        let mut head = pump.answer.reply.head.take().expect("an answer is relayed once");
        if !self.keep_alive.has_committed {
            self.stamp(&mut head);
            downstream.write_head(head, pump.answer.length()).await?;
        }
        loop {
            let outcome;
            (pump, outcome) = downstream.run(pump).await?;
            let outcome = outcome.map(|chunk| self.take_note(&mut pump, chunk, is_stored));
            self.account.summary.first_token = pump.first_token.map(|at| at - started);
            self.account.summary.chunks = pump.chunks;
            match outcome {
                Ok(chunk) if pump.is_over() => return downstream.finish(chunk).await,
                Ok(chunk) if chunk.is_empty() => {}
                Ok(chunk) => downstream.write(chunk).await?,
                Err(Interruption::Failed(failure)) => {
                    let refusal = self.fail(&failure);
                    match Box::pin(self.move_stream(downstream, &mut pump, Some(&failure))).await? {
                        Moved::Elsewhere => continue,
                        Moved::Concluded(ending) => {
                            self.account.summary.usage = pump.complete();
                            self.release();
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

    /// Acts on a chunk before the client sees it, so that its next request finds the id known, or this request gone.
    fn take_note(&mut self, pump: &mut ResponsePump, chunk: Bytes, is_stored: bool) -> Bytes {
        let summary = &mut self.account.summary;
        if let Some(id) = pump.inspector.id.take().filter(|_| is_stored) {
            STORED_RESPONSES.remember(&id, summary, &self.settings.config.limits);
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
                record_failure(fleet, &pump.answer.target, &self.settings.config.health, detail);
            }
        }
        let chunk = pump.accept(chunk);
        if pump.is_over() {
            summary.usage = pump.complete();
            self.release();
        }
        chunk
    }

    /// Holds a failure against whoever is at fault, and gives the gateway's words for it.
    pub(super) fn fail(&self, failure: &Failure) -> Refusal {
        if let Some(fleet) = &self.account.fleet {
            failure.record(fleet, &self.settings.config.health);
        }
        failure.cause.refusal()
    }

    /// Notes why the request stops, and gives the status under which it is counted.
    pub fn stopped(&mut self, stop: &Stop) -> StatusCode {
        let summary = &mut self.account.summary;
        match stop {
            Stop::Refused(refusal) => (summary.status, summary.cause) = (refusal.status, Some(refusal.code)),
            Stop::ClientLeft => summary.status = StatusCode::from_u16(499).expect("a valid status"),
        }
        summary.status
    }

    /// Hands the summary to the metrics, the access log and the rest.
    pub fn end(&mut self) {
        self.demand = None;
        self.release();
        self.account.close(self.client.request_id.as_bytes(), &self.pipeline.gateway);
    }

    pub fn timeouts(&self) -> &Timeouts {
        &self.settings.config.timeouts
    }

    /// Whether the request goes into an access log or a span, which name the client's address.
    pub fn is_reported(&self) -> bool {
        self.settings.destinations.is_some()
    }
}

/// Tells a client that already has a stream's head of a reply that is no stream, and gives the refusal to count.
async fn end_with_reply(downstream: &mut impl Downstream, mut answer: Answer) -> Refusal {
    _ = downstream.write(respond::reply_as_event(&mut answer.reply).await).await;
    let status = Some(answer.reply.status).filter(|status| !status.is_success());
    Refusal::new(status.unwrap_or(StatusCode::BAD_GATEWAY), "stream_error", "The worker sent no stream.")
}
