//! One request from its head to its summary: admit, prepare, route, attempt, respond.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::StatusCode;

use super::account::{Account, Progress};
use super::answer::Answer;
use super::client::Client;
use super::dispatch::Dispatch;
use super::downstream::Downstream;
use super::failure::{Failure, Fault};
use super::fallback::{Departure, Traveller};
use super::itinerary::{Itinerary, Setback};
use super::keep_alive::KeepAlive;
use super::quarantine::Quarantine;
use super::resume::{self, Resumable, Rewriter};
use super::retry::Retries;
use super::search::Search;
use super::sender::{Handling, Sender, is_background};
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
    displaced_demand: Option<DemandToken>,
}

enum Fell {
    Back,
    Nowhere,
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
        if is_background(search.request()) {
            self.handling.background = Some(Arc::default());
        }
        self.account.kind = self.handling.counted_as(search.request());
        let is_stored = search.request().body.get("store").is_none_or(|store| store.is_true());
        if search.request().stream && search.request().route.generates() {
            self.keep_alive = KeepAlive::every(self.timeouts().keep_alive.as_seconds(), search.routing.arrived);
        }
        let mut retries = Retries::new(self.pipeline.quarantine.strikes_of(search.request()));
        let mut resumable = self.resumable(&search);
        let answer = loop {
            let rewriter = resumable.as_mut().map(|resumable| &mut resumable.rewriter);
            let mut tried = self.try_once(downstream, &mut search, &mut retries, rewriter).await;
            if let Some(departure) = retries.departure.take() {
                match Box::pin(self.fall_back(departure, &mut search, &mut retries)).await {
                    Ok(Fell::Back) => {
                        resumable = self.resumable(&search);
                        continue;
                    }
                    Ok(Fell::Nowhere) => {}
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
                Ok(Err(departure)) => {
                    self.account.searched(search);
                    retries.departure = Some(departure);
                    return Ok(None);
                }
                Err(stop) => Err(stop),
            },
        };
        self.routed(&search.served);
        self.account.searched(search);
        let placement = match (placed, retries.last.take()) {
            (Err(Stop::Refused(_)), Some(failure)) => {
                return Box::pin(self.give_up(downstream, *failure, search, retries)).await;
            }
            (Err(Stop::Refused(refusal)), None) => {
                retries.departure = Setback::of_refusal(&refusal).map(Departure::After);
                return Err(refusal.into());
            }
            (placed, _) => placed?,
        };
        let Pipeline { gateway, quarantine, .. } = &*self.pipeline;
        if let Some(strikes) = &retries.strikes {
            quarantine.check_risk(strikes, search, &placement)?;
        }
        self.account.placed(&placement, &search.served.pool);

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
                prefill_hit: self.account.prefill_hit.clone(),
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
                self.account.failed(None, "the worker had stalled".into());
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
        if let Some(itinerary) = &self.itinerary {
            let setback = itinerary.setback(&self.pipeline.gateway.snapshot.load(), search, &failure);
            retries.departure = setback.map(Departure::After);
        }
        if retries.departure.is_none()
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
    ) -> Result<Result<Placement, Departure>, Stop> {
        let gateway = &self.pipeline.gateway;
        let itinerary = self.itinerary.as_ref().expect("the caller has looked");
        if let Some(setback) = itinerary.obstacle(&gateway.snapshot.load(), search.request()) {
            return Ok(Err(Departure::After(setback)));
        }
        if let Some(outcome) = search.submit(gateway) {
            return Ok(Ok(outcome?));
        }
        let since = clock::now();
        let request = search.request().clone();
        let traveller = Traveller { gateway, settings: &self.settings, client: &self.client, itinerary, request };
        let wait = async {
            tokio::select! {
                biased;
                outcome = search.wait(gateway) => outcome.map(Ok),
                departure = traveller.impatience() => Ok(Err(departure)),
            }
        };
        let waited = self.keep_alive.during(downstream, &self.client, wait).await;
        self.account.summary.queued += clock::now() - since;
        Ok(waited??)
    }

    /// Puts the request to the next place of its itinerary.
    async fn fall_back(
        &mut self,
        departure: Departure,
        search: &mut Search,
        retries: &mut Retries,
    ) -> Result<Fell, Refusal> {
        let gateway = &self.pipeline.gateway;
        let Some(itinerary) = &mut self.itinerary else { return Ok(Fell::Nowhere) };
        let request = search.request().clone();
        let traveller = Traveller { gateway, settings: &self.settings, client: &self.client, itinerary, request };
        let Some(transfer) = traveller.leave(departure).await? else { return Ok(Fell::Nowhere) };
        // A failure may have ejected the route's last target, but it is the failure that the operator must see.
        let setback = if retries.last.is_some() { Setback::Failed } else { transfer.setback };
        self.account.fell_back(setback.label(), &transfer.place.model);
        let snapshot = gateway.snapshot.load();
        let public = self.handling.public_name.as_ref().and_then(|name| snapshot.public(name));
        self.handling.is_fallback = public.is_none_or(|public| public.is_fallback(&transfer.place.pool));
        itinerary.move_to(transfer.place, setback);

        // A route that is short of workers must go on showing that it is wanted, or nothing would scale it up.
        let token = self.displaced_demand.take().or(self.demand.take());
        *search = transfer.search;
        self.displaced_demand = token.filter(|token| !Arc::ptr_eq(token, &search.served.metrics.demand_token));
        self.routed(&search.served);
        retries.leave_pool();
        retries.reserved = transfer.placement.map(Box::new);
        Ok(Fell::Back)
    }

    /// Holds a failure against whoever is at fault, and gives the gateway's words for it.
    pub(super) fn fail(&mut self, failure: &Failure) -> Refusal {
        self.account.failed(failure.targets.first(), failure.cause.in_our_words());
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
    pub(super) fn settle(&mut self) {
        // A background response is counted once, by whichever request first sees its usage.
        if let Some(id) = self.handling.background.take()
            && !(self.account.progress.has_output() && STORED_RESPONSES.mark_counted(&id))
        {
            self.account.progress = Progress::None;
        }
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
