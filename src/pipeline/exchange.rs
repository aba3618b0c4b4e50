//! One request from its head to its summary: admit, prepare, route, attempt, respond.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::StatusCode;

use super::account::{Account, Progress};
use super::answer::Answer;
use super::client::Client;
use super::dispatch::{Dispatch, Handling, Sender};
use super::downstream::Downstream;
use super::failure::{Failure, Fault, Interruption, record_failure};
use super::itinerary::{Itinerary, Setback};
use super::keep_alive::KeepAlive;
use super::pump::ResponsePump;
use super::quarantine::Quarantine;
use super::resume::{self, Moved, Resumable, Rewriter};
use super::retry::Retries;
use super::search::Search;
use super::sink::Stop;
use super::stored::STORED_RESPONSES;
use super::watchdog::Alarm;
use super::{outage, respond};
use crate::clock::{self, Seconds};
use crate::config::{Health, Timeouts};
use crate::control::{Gateway, ServedPool, Settings};
use crate::error::Refusal;
use crate::observe::DemandToken;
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
    pub(super) handling: Handling,
    /// For a request whose public name leads to more than one place, until its answer begins.
    pub(super) itinerary: Option<Box<Itinerary>>,
    demand: Option<DemandToken>,
    /// The demand on a pool that the request has left for a fallback.
    pub(super) displaced_demand: Option<DemandToken>,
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
            handling: Handling::default(),
            itinerary: None,
            demand: None,
            displaced_demand: None,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.gateway.stopping.load(Ordering::Relaxed)
    }
}

impl Exchange {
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
        self.account.kind = search.request().route.kind;
        let is_stored = search.request().body.get("store").is_none_or(|store| store.is_true());
        if search.request().stream && search.request().route.generates() {
            self.keep_alive = KeepAlive::every(self.timeouts().keep_alive.as_seconds(), search.routing.arrived);
        }
        let mut retries = Retries::new(self.pipeline.quarantine.strikes_of(search.request()));
        let mut resumable = self.resumable(&search);
        let answer = loop {
            let rewriter = resumable.as_mut().map(|resumable| &mut resumable.rewriter);
            let mut tried = self.try_once(downstream, &mut search, &mut retries, rewriter).await;
            if let Some(setback) = retries.setback.take() {
                match Box::pin(self.fall_back(&search, setback)).await {
                    Ok(Some(next)) => {
                        search = next;
                        retries.leave_pool();
                        resumable = self.resumable(&search);
                        continue;
                    }
                    Ok(None) => {}
                    Err(refusal) => tried = Err(refusal.into()),
                }
            }
            match tried {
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
        self.itinerary = None;
        if self.keep_alive.has_committed && !(answer.reply.is_event_stream && answer.reply.status.is_success()) {
            return Err(Box::pin(end_with_reply(downstream, answer)).await.into());
        }
        let resumable = resumable.filter(|resumable| resumable.follows(&answer));
        self.relay(downstream, answer, resumable, is_stored).await
    }

    fn resumable(&self, search: &Search) -> Option<Box<Resumable>> {
        let limits = &self.settings.config.limits;
        search.served.pool.resumes.then(|| Resumable::of(search, &self.pipeline.gateway, limits)).flatten()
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
            None if self.itinerary.is_none() => self.place(downstream, search).await,
            None => match Box::pin(self.place_or_leave(downstream, search)).await {
                Ok(Ok(placement)) => Ok(placement),
                Ok(Err(setback)) => {
                    retries.setback = Some(if retries.last.is_some() { Setback::Failed } else { setback });
                    return Ok(None);
                }
                Err(stop) => Err(stop),
            },
        };
        self.routed(&search.served);
        let placement = match (placed, retries.last.take()) {
            (Err(Stop::Refused(_)), Some(failure)) => {
                return Box::pin(self.give_up(downstream, *failure, search, retries)).await;
            }
            (Err(Stop::Refused(refusal)), None) => {
                retries.setback = Setback::of_refusal(&refusal);
                return Err(refusal.into());
            }
            (placed, _) => placed?,
        };
        let Pipeline { gateway, quarantine, .. } = &*self.pipeline;
        if let Some(strikes) = &retries.strikes {
            quarantine.check_risk(strikes, search, &placement)?;
        }
        self.account.placed(&placement);

        let rules = &search.served.rules;
        if search.routing.attempt == 1 {
            search.served.retries.earn(rules.retries.budget);
        }
        let timeout = if search.request().stream { rules.timeouts.first_byte } else { rules.timeouts.whole_answer };
        let dispatch = {
            let worker = &placement.main.target().worker;
            let edited = rewriter.map(|rewriter| resume::address(search, worker, rewriter)).transpose()?.flatten();
            let sender = Sender {
                head: downstream.head(),
                client: &self.client,
                handling: &self.handling,
                summary: &self.account.summary,
            };
            Dispatch::new(&sender, edited.as_ref().unwrap_or(search), placement)?
        };
        let watchdog = dispatch.watchdog(timeout.as_seconds());
        if !search.request().stream {
            self.account.progress =
                Progress::Unseen { since: watchdog.sent, max_tokens: search.request().max_tokens() };
        }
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
                            alarm = watchdog.watch(gateway, search, retries.may_move(search)) => Err(alarm),
                        }
                    };
                    Box::pin(self.keep_alive.during(downstream, &self.client, watched)).await?
                }
            }
        };
        if !search.request().stream {
            self.account.progress = Progress::None;
        }
        match outcome {
            Ok(answer) => {
                retries.succeeded();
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
        match retries.retry(failure, search) {
            Ok(()) => Ok(None),
            Err(failure) => self.give_up(downstream, *failure, search, retries).await,
        }
    }

    /// Gives the last failure to pass on, unless the request is to wait for its workers to come back.
    /// If a fallback can take it, `retries` says so.
    async fn give_up(
        &mut self,
        downstream: &mut impl Downstream,
        failure: Failure,
        search: &mut Search,
        retries: &mut Retries,
    ) -> Result<Option<Answer>, Stop> {
        retries.setback = Setback::of_failure(&failure).filter(|setback| self.can_fall_back(search, *setback));
        if retries.setback.is_none()
            && matches!(failure.fault(), Fault::Worker | Fault::Unproven)
            && let Some(lost) = retries.take_lost(search)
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

    /// Does what `place` does, unless the request has a reason to leave for the next place of its itinerary.
    async fn place_or_leave(
        &mut self,
        downstream: &mut impl Downstream,
        search: &mut Search,
    ) -> Result<Result<Placement, Setback>, Stop> {
        let gateway = &self.pipeline.gateway;
        let itinerary = self.itinerary.as_ref().expect("the caller has looked");
        if let Some(setback) = itinerary.obstacle(&gateway.snapshot.load(), search.request()) {
            return Ok(Err(setback));
        }
        if let Some(outcome) = search.submit(gateway) {
            return Ok(Ok(outcome?));
        }
        let since = clock::now();
        let request = search.request().clone();
        let wait = async {
            tokio::select! {
                biased;
                outcome = search.wait(gateway) => outcome.map(Ok),
                setback = itinerary.impatience(gateway, &request) => Ok(Err(setback)),
            }
        };
        let waited = self.keep_alive.during(downstream, &self.client, wait).await;
        self.account.summary.queued += clock::now() - since;
        Ok(waited??)
    }

    async fn relay(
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
                record_failure(fleet, &pump.answer.target, self.health(), detail);
            }
        }
        let chunk = pump.accept(chunk);
        if pump.is_over() {
            pump.complete();
        }
        chunk
    }

    /// Holds a failure against whoever is at fault, and gives the gateway's words for it.
    pub(super) fn fail(&self, failure: &Failure) -> Refusal {
        if let Some(fleet) = &self.account.fleet {
            failure.record(fleet, self.health());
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
        self.displaced_demand = None;
        self.settle();
        self.account.close(self.client.request_id.as_bytes(), &self.pipeline.gateway);
    }

    /// Counts the request's usage against its tenant. This comes before the client sees the end, so that its next
    /// request finds this one gone.
    fn settle(&mut self) {
        self.account.count_usage();
        self.release();
    }

    /// The pool's, once the request has one.
    pub fn timeouts(&self) -> &Timeouts {
        self.account.rules.as_ref().map_or(&self.settings.config.timeouts, |rules| &rules.timeouts)
    }

    pub(super) fn health(&self) -> &Health {
        self.account.rules.as_ref().map_or(&self.settings.config.health, |rules| &rules.health)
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
