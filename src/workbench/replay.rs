//! Runs a workload through the real scheduler and simulated ranks, jumping from each event to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use futures::FutureExt;

use super::figures::{Answered, Figures, Tally};
use super::hardware::Delays;
use super::model::PoolModel;
use super::rank::{Rank, Task};
use super::workload::{Arrival, Workload};
use crate::clock::Seconds;
use crate::config::Config;
use crate::engine::probe::reports_load;
use crate::fleet::Lease;
use crate::policy::Policy;
use crate::scheduler::{Driver, Outcome, Pause, Placement, Pool, Ticket, Wake};

/// A decision, and each target in it, as `cargo bench` times `cache_aware`. A replay reckons with these where `serve`
/// reads the clock, so that its figures are the same on every machine.
const PER_DECISION: Seconds = 5e-6;
const PER_TARGET: Seconds = 14e-9;

/// Requests are numbered as they are made.
type RequestId = usize;
type Delivery = (RequestId, Outcome);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The gateway gets the first or the last token of a request's current leg.
    FirstToken(RequestId),
    LastToken(RequestId),
    /// That leg joins its rank's queue.
    Reached(RequestId),
    /// The rank in this slot ends a step.
    Step(usize),
    Arrival(RequestId),
    Pass,
    HealthCheck,
}

/// A request from its making to its end.
struct Exchange {
    arrival: Arrival,
    /// Its session's number and its own, in a closed loop.
    turn: Option<(usize, usize)>,
    arrived: Seconds,
    ticket: Option<Ticket>,
    /// The current leg.
    leg: Option<(Lease, Delays)>,
    /// The decode leg, while the prefill leg runs.
    decode: Option<Lease>,
    /// Known once it has been prefilled.
    cached: Option<u32>,
    first_token: Seconds,
}

struct Replay<'a> {
    workload: Workload<'a>,
    model: &'a PoolModel,
    pool: Arc<Pool>,
    check_every: Seconds,
    now: Seconds,
    /// By the bits of their times, which sort as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// By slot, each with whether a step is under way.
    ranks: Vec<(Rank<RequestId>, bool)>,
    exchanges: HashMap<RequestId, Exchange>,
    made: usize,
    sessions_begun: usize,
    outcomes: (mpsc::Sender<Delivery>, mpsc::Receiver<Delivery>),
    driver: Driver,
    /// When the next pass is due, if one is. Any other `Event::Pass` has been overtaken.
    next_pass: Option<Seconds>,
    rests_until: Seconds,
    is_checking: bool,
    tally: Tally,
}

/// `progress` is told of each arrival's time.
pub fn run(
    workload: Workload,
    model: &PoolModel,
    policy: Arc<Policy>,
    config: &Config,
    mut progress: impl FnMut(Seconds),
) -> Figures {
    fastrand::seed(0);
    let pool = model.start(policy, config);
    let mut replay = Replay {
        ranks: model.profiles().map(|profile| (Rank::new(profile), false)).collect(),
        check_every: config.rules(&model.stated).health.interval.as_seconds(),
        now: 0.0,
        events: BinaryHeap::new(),
        exchanges: HashMap::default(),
        made: 0,
        sessions_begun: 0,
        outcomes: mpsc::channel(),
        driver: Driver::new(Seconds::INFINITY),
        next_pass: None,
        rests_until: 0.0,
        is_checking: false,
        tally: Tally::new(workload),
        workload,
        model,
        pool,
    };
    replay.start();
    while let Some(Reverse((time, event))) = replay.events.pop() {
        replay.now = f64::from_bits(time);
        match event {
            Event::FirstToken(id) => replay.first_token(id),
            Event::LastToken(id) => replay.last_token(id),
            Event::Reached(id) => replay.reach(id),
            Event::Step(slot) => replay.finish_step(slot),
            Event::Arrival(id) => {
                progress(replay.now);
                replay.arrive(id);
            }
            Event::Pass if replay.next_pass == Some(replay.now) => replay.pass(),
            Event::Pass => {}
            Event::HealthCheck => replay.check_health(),
        }
        let state = &replay.pool.state;
        if state.waiting() > 0 && state.fleet.changed().now_or_never().is_some() {
            replay.want_pass(replay.now);
        }
    }
    replay.tally.figures(&replay.pool.policy.name, &replay.pool.state.script_errors)
}

/// The clients.
impl Replay<'_> {
    fn start(&mut self) {
        match self.workload {
            Workload::Open { .. } => self.make_next_arrival(),
            Workload::Closed { clients, seconds, .. } => {
                (0..clients).for_each(|client| self.make_turn(None, seconds / 8.0 * client as f64 / clients as f64));
            }
        }
    }

    fn make_next_arrival(&mut self) {
        if let Workload::Open { arrivals, rate } = self.workload
            && let Some(arrival) = arrivals.get(self.made)
        {
            self.make(arrival.clone(), None, arrival.at / rate);
        }
    }

    /// Has a client go on after a turn, or begin a new session.
    fn make_turn(&mut self, last: Option<(usize, usize)>, after: Seconds) {
        let Workload::Closed { seconds, turn, .. } = self.workload else { return };
        let next = last.and_then(|(session, index)| Some((turn(session, index + 1)?, (session, index + 1))));
        let next = next.or_else(|| {
            let session = self.sessions_begun;
            self.sessions_begun += 1;
            Some((turn(session, 0)?, (session, 0)))
        });
        if let Some((arrival, numbers)) = next.filter(|(arrival, _)| after + arrival.at < seconds) {
            let at = after + arrival.at;
            self.make(arrival, Some(numbers), at);
        }
    }

    fn make(&mut self, arrival: Arrival, turn: Option<(usize, usize)>, at: Seconds) {
        let exchange = Exchange {
            arrival,
            turn,
            arrived: at,
            ticket: None,
            leg: None,
            decode: None,
            cached: None,
            first_token: at,
        };
        self.exchanges.insert(self.made, exchange);
        self.schedule(at, Event::Arrival(self.made));
        self.made += 1;
    }

    fn end(&mut self, id: RequestId, is_answered: bool) {
        let Exchange { arrival, turn, arrived, cached, first_token, .. } =
            self.exchanges.remove(&id).expect("it is open");
        let answered = Answered { arrival: &arrival, first_token, cached: cached.unwrap_or(0) };
        self.tally.count(arrived, self.now, is_answered.then_some(answered));
        // A client that is refused does not ask again within the same instant.
        self.make_turn(turn, self.now + if is_answered { 0.0 } else { 1.0 });
    }
}

/// The gateway.
impl Replay<'_> {
    fn arrive(&mut self, id: RequestId) {
        self.make_next_arrival();
        if !std::mem::replace(&mut self.is_checking, true) {
            self.schedule(self.now, Event::HealthCheck);
        }
        let request = self.exchanges[&id].arrival.request();
        let routing = self.pool.routing(request.into(), self.now);
        match self.pool.submit(&routing, self.now) {
            Some(outcome) => self.dispatch(id, outcome),
            None => {
                let outcomes = self.outcomes.0.clone();
                let ticket =
                    self.pool.wait(routing, self.now, Box::new(move |outcome| _ = outcomes.send((id, outcome))));
                self.exchange(id).ticket = Some(ticket);
            }
        }
    }

    fn want_pass(&mut self, at: Seconds) {
        let at = at.max(self.rests_until);
        if self.next_pass.is_none_or(|due| at < due) {
            self.next_pass = Some(at);
            self.schedule(at, Event::Pass);
        }
    }

    fn pass(&mut self) {
        let each = PER_DECISION + PER_TARGET * self.ranks.len() as f64;
        let mut spent = 0.0;
        let Pause { rest, wake } = self.driver.run(&self.pool, self.now, || {
            spent += each;
            each
        });
        self.next_pass = None;
        self.rests_until = self.now + spent + rest;
        match wake {
            Wake::AtOnce => self.want_pass(self.rests_until),
            Wake::OnChangeOrAfter(tick) => self.want_pass(self.rests_until + tick),
            Wake::OnChange => {}
        }
        while let Ok((id, outcome)) = self.outcomes.1.try_recv() {
            self.dispatch(id, outcome);
        }
    }

    fn dispatch(&mut self, id: RequestId, outcome: Outcome) {
        match outcome {
            Ok(Placement { prefill: Some(prefill), main }) => {
                self.exchange(id).decode = Some(main);
                self.send(id, prefill);
            }
            Ok(Placement { prefill: None, main }) => self.send(id, main),
            Err(_) => self.end(id, false),
        }
    }

    fn send(&mut self, id: RequestId, lease: Lease) {
        let draw = self.exchanges[&id].turn.map_or(id, |(session, index)| session << 16 | index);
        let delays = self.model.hardware.delays(draw as u64);
        let inbound = delays.inbound + self.ranks[lease.target().slot].0.profile.delay;
        self.exchange(id).leg = Some((lease, delays));
        self.schedule(self.now + inbound, Event::Reached(id));
    }

    fn first_token(&mut self, id: RequestId) {
        let now = self.now;
        let exchange = self.exchange(id);
        exchange.first_token = now;
        if let Some((lease, _)) = exchange.leg.as_mut().filter(|_| exchange.arrival.stream) {
            lease.first_token(now);
        }
    }

    fn last_token(&mut self, id: RequestId) {
        let now = self.now;
        let exchange = self.exchange(id);
        let (mut lease, _) = exchange.leg.take().expect("it has been sent");
        // A stream has no usage unless the client asks for it.
        if let Some(cached) = exchange.cached.filter(|_| !exchange.arrival.stream) {
            lease.saw_usage(exchange.arrival.prompt.tokens.into(), cached.into());
        }
        if let Some(decode) = exchange.decode.take() {
            lease.complete(now, 1);
            self.send(id, decode);
        } else {
            lease.complete(now, exchange.arrival.output.into());
            self.end(id, true);
        }
    }

    fn check_health(&mut self) {
        let fleet = &self.pool.state.fleet;
        for (target, (rank, _)) in self.pool.targets.iter().zip(&self.ranks) {
            let reading = reports_load(target.worker.engine).then(|| rank.reading());
            fleet.reconcile(target, fleet.mark(target), reading, self.now);
        }
        self.is_checking = self.exchanges.values().any(|exchange| exchange.arrived <= self.now);
        if self.is_checking {
            self.schedule(self.now + self.check_every, Event::HealthCheck);
        }
    }
}

/// The engines.
impl Replay<'_> {
    fn reach(&mut self, id: RequestId) {
        let Exchange { arrival, leg, decode, cached, .. } = &self.exchanges[&id];
        let slot = leg.as_ref().expect("it has been sent").0.target().slot;
        let task = Task::new(id, arrival.prompt.clone(), if decode.is_some() { 1 } else { arrival.output });
        let (rank, is_stepping) = &mut self.ranks[slot];
        rank.submit(if cached.is_some() { task.with_work(0) } else { task });
        if !*is_stepping {
            self.start_step(slot);
        }
    }

    fn start_step(&mut self, slot: usize) {
        let step = self.ranks[slot].0.start_step();
        self.ranks[slot].1 = step.is_some();
        if let Some(step) = step {
            self.schedule(self.now + step, Event::Step(slot));
        }
    }

    fn finish_step(&mut self, slot: usize) {
        let Self { now, events, exchanges, ranks, .. } = self;
        ranks[slot].0.finish_step(|task| {
            if task.generated > 1 && !task.is_done() {
                return true;
            }
            let exchange = exchanges.get_mut(&task.owner).expect("it is open");
            let delays = exchange.leg.as_ref().expect("it has been sent").1;
            if task.generated == 1 {
                let is_withheld = exchange.arrival.stream && exchange.decode.is_none();
                exchange.cached.get_or_insert(task.cached);
                exchange.first_token = *now + if is_withheld { delays.first_token } else { delays.last_token };
                events.push(Reverse((exchange.first_token.to_bits(), Event::FirstToken(task.owner))));
            }
            if task.is_done() {
                let end = exchange.first_token.max(*now + delays.last_token);
                events.push(Reverse((end.to_bits(), Event::LastToken(task.owner))));
            }
            true
        });
        self.start_step(slot);
    }

    fn schedule(&mut self, at: Seconds, event: Event) {
        self.events.push(Reverse((at.to_bits(), event)));
    }

    fn exchange(&mut self, id: RequestId) -> &mut Exchange {
        self.exchanges.get_mut(&id).expect("it is open")
    }
}
