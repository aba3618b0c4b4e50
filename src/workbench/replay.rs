//! Runs a trace through the real scheduler and simulated ranks, jumping from each event to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroU16;
use std::sync::{Arc, mpsc};

use futures::FutureExt;
use http::HeaderMap;
use serde_json::json;

use super::figures::{Figures, Tally};
use super::rank::{Hardware, Rank, Task};
use super::trace::Arrival;
use crate::clock::Seconds;
use crate::config::{Config, Engine, PoolConfig, Role, WorkerConfig};
use crate::fleet::{Lease, Worker};
use crate::policy::Policy;
use crate::request::{Request, route};
use crate::scheduler::{Outcome, Placement, Pool, PoolState, Ticket};

/// A decision, and each target in it, as `cargo bench` times `cache_aware`. A replay reckons with these where `serve`
/// reads the clock, so that its figures are the same on every machine.
const PER_DECISION: Seconds = 5e-6;
const PER_TARGET: Seconds = 14e-9;

#[derive(Clone, clap::Args)]
pub struct Layout {
    /// Simulated workers.
    #[arg(long, value_name = "N", default_value = "8")]
    pub workers: NonZeroU16,
    /// Data-parallel ranks of each.
    #[arg(long, value_name = "N", default_value = "1")]
    pub dp: NonZeroU16,
    /// How many of the workers only prefill. The rest then only decode.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub prefill: u16,
    #[command(flatten)]
    pub hardware: Hardware,
}

impl Layout {
    fn pool(&self, policy: Arc<Policy>) -> Arc<Pool> {
        let worker = |index: u16| {
            let role = (self.prefill > 0).then_some(if index < self.prefill { Role::Prefill } else { Role::Decode });
            let config = WorkerConfig::new(format!("http://worker-{index}").parse().expect("a URL"), role);
            let config = WorkerConfig { dp_size: Some(self.dp), kv_tokens: Some(self.hardware.kv_tokens), ..config };
            // vLLM, since it also allows `skip`.
            Arc::new(Worker::assumed(config, Engine::Vllm))
        };
        let workers = (0..self.workers.get()).map(worker).collect();
        Pool::new("replay", (&Config::default(), &PoolConfig::default()), policy, workers, PoolState::default())
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The rank in this slot ends a step.
    Step(usize),
    Arrival(usize),
    Pass,
    HealthCheck,
}

/// One leg of a request, as a rank holds it.
struct Leg {
    request: usize,
    lease: Option<Lease>,
    /// The decode leg, while this one prefills.
    next: Option<Lease>,
}

/// A request's index, and how its wait ended.
type Delivered = (usize, Outcome);

struct Replay<'a> {
    arrivals: &'a [Arrival],
    rate: f64,
    pool: Arc<Pool>,
    now: Seconds,
    /// By the bits of their times, which sort as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// By slot, each with whether a step is under way.
    ranks: Vec<(Rank<Leg>, bool)>,
    tickets: Vec<Option<Ticket>>,
    outcomes: (mpsc::Sender<Delivered>, mpsc::Receiver<Delivered>),
    /// When the next pass is due, if one is. Any other `Event::Pass` has been overtaken.
    next_pass: Option<Seconds>,
    rests_until: Seconds,
    is_checking: bool,
    tally: Tally,
}

/// `progress` is called for each arrival.
pub fn run(arrivals: &[Arrival], layout: &Layout, policy: Arc<Policy>, rate: f64, progress: impl Fn()) -> Figures {
    fastrand::seed(0);
    let pool = layout.pool(policy);
    let mut replay = Replay {
        ranks: pool.targets.iter().map(|_| (Rank::new(layout.hardware), false)).collect(),
        tickets: arrivals.iter().map(|_| None).collect(),
        outcomes: mpsc::channel(),
        events: BinaryHeap::new(),
        now: 0.0,
        next_pass: None,
        rests_until: 0.0,
        is_checking: false,
        tally: Tally::default(),
        arrivals,
        rate,
        pool,
    };
    replay.schedule(0.0, Event::Arrival(0));
    while let Some(Reverse((time, event))) = replay.events.pop() {
        replay.now = f64::from_bits(time);
        match event {
            Event::Step(slot) => replay.finish_step(slot),
            Event::Arrival(request) => {
                progress();
                replay.arrive(request);
            }
            Event::Pass if replay.next_pass == Some(replay.now) => replay.pass(),
            Event::Pass => {}
            Event::HealthCheck => replay.check_health(),
        }
        let state = &replay.pool.state;
        if state.waiting() > 0 && state.fleet.changed.notified().now_or_never().is_some() {
            replay.want_pass(replay.now);
        }
    }
    replay.tally.figures(&replay.pool, rate, arrivals.len())
}

impl Replay<'_> {
    fn schedule(&mut self, at: Seconds, event: Event) {
        self.events.push(Reverse((at.to_bits(), event)));
    }

    fn arrive(&mut self, index: usize) {
        if let Some(next) = self.arrivals.get(index + 1) {
            self.schedule(next.at / self.rate, Event::Arrival(index + 1));
        }
        if !std::mem::replace(&mut self.is_checking, true) {
            self.schedule(self.now, Event::HealthCheck);
        }
        let Arrival { prompt, output, stream, session, tenant, .. } = &self.arrivals[index];
        let body = json!({"max_tokens": output, "stream": stream, "session_id": session.map(|id| id.to_string())});
        let request =
            Request::parse(route::CHAT, HeaderMap::new(), body.to_string().into(), tenant.as_deref().map(Into::into));
        let request = Request { prompt: prompt.clone().into(), ..request.expect("a valid request") };
        let routing = self.pool.routing(request.into(), self.now);
        match self.pool.submit(&routing, self.now) {
            Some(outcome) => self.dispatch(index, outcome),
            None => {
                let outcomes = self.outcomes.0.clone();
                let deliver = Box::new(move |outcome| _ = outcomes.send((index, outcome)));
                self.tickets[index] = Some(self.pool.wait(routing, self.now, deliver));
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
        let (pass, each) = (self.pool.pass(self.now), PER_DECISION + PER_TARGET * self.ranks.len() as f64);
        (self.next_pass, self.rests_until) = (None, self.now + pass.decisions as f64 * each + pass.rest(each));
        if let Some(tick) = pass.tick {
            self.want_pass(self.rests_until + tick);
        }
        while let Ok((index, outcome)) = self.outcomes.1.try_recv() {
            self.dispatch(index, outcome);
        }
    }

    fn dispatch(&mut self, request: usize, outcome: Outcome) {
        let Ok(Placement { prefill, main }) = outcome else { return };
        let Arrival { prompt, output, .. } = &self.arrivals[request];
        self.submit(match prefill {
            Some(prefill) => Task::new(Leg { request, lease: Some(prefill), next: Some(main) }, prompt.clone(), 1),
            None => Task::new(Leg { request, lease: Some(main), next: None }, prompt.clone(), *output),
        });
    }

    fn submit(&mut self, task: Task<Leg>) {
        let slot = task.owner.lease.as_ref().expect("a new leg has its lease").target().slot;
        self.ranks[slot].0.submit(task);
        if !self.ranks[slot].1 {
            self.start_step(slot);
        }
    }

    fn start_step(&mut self, slot: usize) {
        let step = self.ranks[slot].0.start_step();
        self.ranks[slot].1 = step.is_some();
        step.into_iter().for_each(|step| self.schedule(self.now + step, Event::Step(slot)));
    }

    fn finish_step(&mut self, slot: usize) {
        let (now, tally, mut transfers) = (self.now, &mut self.tally, Vec::new());
        self.ranks[slot].0.finish_step(|task| {
            let (is_first, is_last) = (task.generated == 1, task.is_done());
            let Some(lease) = task.owner.lease.as_mut().filter(|_| is_first || is_last) else { return true };
            let (request, arrival) = (task.owner.request, &self.arrivals[task.owner.request]);
            let waited = now - arrival.at / self.rate;
            if is_first && !task.is_transferred {
                tally.cached_tokens += u64::from(task.cached);
                tally.prompt_tokens += u64::from(arrival.prompt.tokens);
            }
            if is_first && arrival.stream {
                lease.first_token(now);
            }
            if let Some(decode) = task.owner.next.take() {
                let leg = Leg { request, lease: Some(decode), next: None };
                transfers.push(Task::new(leg, std::mem::take(&mut task.prompt), arrival.output).transferred());
            } else {
                tally.first_tokens.extend(is_first.then_some(waited));
                tally.total_time += if is_last { waited } else { 0.0 };
            }
            if let Some(lease) = task.owner.lease.take_if(|_| is_last) {
                lease.complete(now, task.generated.into());
            }
            true
        });
        self.start_step(slot);
        transfers.into_iter().for_each(|task| self.submit(task));
    }

    fn check_health(&mut self) {
        for (load, (rank, _)) in self.pool.state.fleet.loads.lock().slots.iter_mut().zip(&self.ranks) {
            load.reconcile(load.mark(), rank.reading(), self.now);
        }
        self.is_checking = self.ranks.iter().any(|(_, is_busy)| *is_busy) || self.pool.state.waiting() > 0;
        if self.is_checking {
            self.schedule(self.now + Config::default().health.interval.as_seconds(), Event::HealthCheck);
        }
    }
}
