//! Runs the passes over a pool's queue, and says when to come back. `serve` and `replay` differ only in their clocks.

use std::sync::Arc;

use super::last_hold::{Awaited, BACKLOGGED_TOKENS, LastHold, Outlook, SlotSet, busy_for, next_ask};
use super::line::Place;
use super::pass::Pass;
use crate::clock::Seconds;
use crate::error::Refusal;
use crate::fleet::Facts;
use crate::policy::{Conditions, RoutingRequest};
use crate::scheduler::decide::{Deferred, Precedence};
use crate::scheduler::decision::{Decision, Hold, HoldCause};
use crate::scheduler::pool::Pool;

/// Room that comes free during a pass is left to the next, so that those already asked get it first. A waiter stands
/// back only this often, lest a target that is always coming free starve it.
const MAX_DEFERRALS: u8 = 8;
/// A new waiter is asked as often as a target prefills `BACKLOGGED_TOKENS`, within these bounds.
const MIN_TICK: Seconds = 0.001;
const MAX_TICK: Seconds = 0.025;
/// However long the queue and slow the script, asking in vain takes at most a quarter of a core.
const REST_PER_SECOND_IN_VAIN: f64 = 3.0;

/// What the caller is to do before it calls again.
pub struct Pause {
    /// First it waits this long, whatever happens.
    pub rest: Seconds,
    pub wake: Wake,
}

pub enum Wake {
    /// The pass is not over.
    AtOnce,
    OnChangeOrAfter(Seconds),
    /// `Fleet::changed` tells of one.
    OnChange,
}

pub struct Driver {
    /// A pass that has taken this long pauses, so that it holds up no tokens.
    slice: Seconds,
    under_way: Option<Round>,
    passes: u64,
    rotated_to: u64,
}

/// A pass, and what it has found so far.
struct Round {
    pass: Pass,
    /// The queue's count of versions and the fleet's count of releases when it began.
    generation: u64,
    releases: Option<u64>,
    /// Found when it is needed, and again after each placement.
    outlook: Option<Outlook>,
    held_tokens: Arc<Vec<f64>>,
    /// The same when the pass last paused, if tenants or kinds of traffic compete.
    held_earlier: Vec<f64>,
    /// The sum of `held_tokens`, which is needed for each waiter.
    held_total: f64,
    has_newcomers: bool,
    /// These take effect at its end, so that nobody is asked twice.
    places: Vec<Place>,
    /// Whether the last waiter was held, and whether any was.
    was_held: bool,
    has_held: bool,
    min_interval: Seconds,
    ask_again_at: Seconds,
}

/// A waiter that is to be asked about.
struct Due {
    id: u64,
    routing: RoutingRequest,
    deferrals: u8,
    has_batch_waiting: bool,
}

impl Driver {
    pub fn new(slice: Seconds) -> Self {
        Self { slice, under_way: None, passes: 0, rotated_to: 0 }
    }

    /// Begins a pass or goes on with one. `lap` is called after each decision, and gives the time that it took.
    pub fn run(&mut self, pool: &Pool, now: Seconds, mut lap: impl FnMut() -> Seconds) -> Pause {
        let mut round = self.under_way.take().unwrap_or_else(|| self.begin(pool, now));
        let (mut spent, mut rest) = (0.0, 0.0);
        while let Some(due) = round.next_due(pool, now) {
            round.ask(pool, due, now);
            let took = lap();
            spent += took;
            rest += if round.was_held { REST_PER_SECOND_IN_VAIN * took } else { 0.0 };
            if spent > self.slice {
                if pool.state.queue.line.lock().is_contested() {
                    round.held_earlier.clone_from(&round.held_tokens);
                }
                self.under_way = Some(round);
                return Pause { rest, wake: Wake::AtOnce };
            }
        }
        self.rotated_to = round.pass.rotated_to;
        Pause { rest, wake: round.finish(pool, now) }
    }

    fn begin(&mut self, pool: &Pool, now: Seconds) -> Round {
        let state = &pool.state;
        while let Some(overdue) = { state.queue.line.lock().oldest_before(now - pool.max_wait) } {
            let message = format!("No worker became free within {} s.", pool.max_wait);
            state.deliver(overdue, Err(Refusal::unavailable("queue_timeout", message)));
        }
        self.passes += 1;
        let line = state.queue.line.lock();
        Round {
            pass: Pass::new(&line, &state.fleet, !pool.policy.orders_tenants, self.passes, self.rotated_to),
            generation: line.generation,
            releases: state.fleet.seen().releases,
            outlook: None,
            held_tokens: Arc::default(),
            held_total: 0.0,
            has_newcomers: !line.fresh.is_empty(),
            held_earlier: Vec::new(),
            places: Vec::new(),
            was_held: false,
            has_held: false,
            min_interval: (BACKLOGGED_TOKENS / state.fleet.typical_rate()).clamp(MIN_TICK, MAX_TICK),
            ask_again_at: Seconds::INFINITY,
        }
    }
}

impl Round {
    /// Passes over the waiters whose last holds still stand.
    fn next_due(&mut self, pool: &Pool, now: Seconds) -> Option<Due> {
        let line = &mut *pool.state.queue.line.lock();
        loop {
            let id = self.pass.next(line, &pool.state.fleet, self.was_held, now)?;
            self.was_held = false;
            let Some(waiter) = line.waiters.get_mut(&id) else { continue };
            waiter.asked_in = self.pass.number;
            if let Some(hold) = waiter.last_hold
                && hold.still_stands(self.generation, self.depth(), self.outlook(pool, now), &pool.state.fleet, now)
            {
                self.note_hold(hold);
                continue;
            }
            let (routing, deferrals) = (waiter.routing.clone(), waiter.deferrals);
            return Some(Due { id, routing, deferrals, has_batch_waiting: line.has_batch() });
        }
    }

    fn ask(&mut self, pool: &Pool, Due { id, routing, deferrals, has_batch_waiting }: Due, now: Seconds) {
        let state = &pool.state;
        let outlook = self.outlook(pool, now);
        let mut precedence = Precedence::default();
        if self.has_held && deferrals < MAX_DEFERRALS {
            precedence = Precedence { releases: self.releases, held_earlier: &self.held_earlier };
        }
        let conditions = Conditions {
            queue_length: state.waiting(),
            held_tokens: Some(self.held_tokens.clone()),
            has_batch_waiting,
            ..Conditions::default()
        };
        let decision = pool.decide_since(precedence, &routing, &conditions, now);
        drop(conditions);
        match decision {
            Ok(Decision::Go(placement)) => {
                self.outlook = None;
                state.deliver(id, Ok(placement));
            }
            Ok(Decision::Refuse(refusal)) => state.deliver(id, Err(refusal)),
            Ok(Decision::Hold(hold)) => self.hold(pool, id, &routing, &hold, outlook, now),
            Err(Deferred) => {
                self.was_held = true;
                self.ask_again_at = now;
                state.queue.line.lock().defer(id);
            }
        }
    }

    fn hold(&mut self, pool: &Pool, id: u64, routing: &RoutingRequest, hold: &Hold, outlook: Outlook, now: Seconds) {
        let state = &pool.state;
        let awaited = hold.tentative_claim.as_ref().map(|claim| Awaited::new(claim, &state.fleet, now));
        let lacks_room = hold.cause == HoldCause::Room;
        let rests_on_load = lacks_room || (hold.cause == HoldCause::Policy && !hold.is_timed);
        let unprompted = || next_ask(hold, awaited, self.depth(), now - routing.arrived, self.min_interval, now);
        let last = LastHold {
            awaited,
            generation: self.generation,
            lacks_room,
            outlook: rests_on_load.then_some(outlook),
            asked_at: now,
            ask_again_at: hold.ends_in.map_or_else(unprompted, |wait| now + wait),
        };
        self.note_hold(last);
        self.places.push(Place::new(hold.class, routing, hold.order, id, hold.flow_key));
        if let Some(waiter) = state.queue.line.lock().waiters.get_mut(&id) {
            waiter.last_hold = Some(last);
            waiter.log.note(hold.cause, hold.tentative_claim.as_ref().map(|claim| &claim.target), state.waiting(), now);
        }
    }

    /// How many of its lane are ahead of the waiter that is being asked about, as far as the pass knows.
    fn depth(&self) -> usize {
        self.pass.depth().unwrap_or(usize::MAX)
    }

    fn note_hold(&mut self, hold: LastHold) {
        self.was_held = true;
        self.has_held = true;
        self.ask_again_at = self.ask_again_at.min(hold.ask_again_at);
        if let Some(Awaited { slot, work, .. }) = hold.awaited {
            let held = Arc::make_mut(&mut self.held_tokens);
            held.resize(held.len().max(slot + 1), 0.0);
            held[slot] += work;
            self.held_total += work;
        }
    }

    fn outlook(&mut self, pool: &Pool, now: Seconds) -> Outlook {
        let fleet = *self.outlook.get_or_insert_with(|| {
            let changes = pool.state.fleet.changes();
            let is_free = |facts: Facts| {
                facts.excess_tokens() <= BACKLOGGED_TOKENS && !(pool.policy.reads_excess && facts.is_full())
            };
            let free = pool.state.fleet.column(&pool.targets, now, |facts| is_free(facts).into());
            let free = pool.targets.iter().zip(&*free).filter(|(_, is_free)| **is_free > 0.0);
            let free_targets = free.fold(SlotSet::default(), |set, (target, _)| set.with(target.slot));
            Outlook { changes, free_targets, has_newcomers: self.has_newcomers, held_tokens: 0.0 }
        });
        Outlook { held_tokens: self.held_total, ..fleet }
    }

    fn finish(self, pool: &Pool, now: Seconds) -> Wake {
        let state = &pool.state;
        {
            let mut line = state.queue.line.lock();
            line.held_tokens = Some(self.held_tokens);
            for place in &self.places {
                line.put(place.id, Some(*place));
            }
        }
        while let Some(surplus) = { state.queue.line.lock().surplus(&pool.limits) } {
            state.deliver(surplus, Err(Refusal::too_many("queue_full", "The gateway's queue is full.")));
        }
        if state.waiting() == 0 {
            return Wake::OnChange;
        }
        let until_free = state.fleet.column(&pool.targets, now, busy_for);
        let until_due = if self.has_held { self.ask_again_at - now } else { self.min_interval };
        Wake::OnChangeOrAfter(
            until_free.iter().copied().filter(|wait| *wait > 0.0).fold(until_due, f64::min).max(MIN_TICK),
        )
    }
}
