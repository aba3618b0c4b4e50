//! Requests that a script has held, and the passes that ask it again.
//!
//! A pass cannot ask everyone. Waiters that look alike to the script share a lane, and a pass takes the lanes' fronts
//! together, lowest order first, giving up on a lane after a few holds. So a busy rank stalls only its own lane. A
//! further few are asked in rotation, for any whom the script tells apart in a way that lanes miss.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Decision, Hold, Placement, Pool, PoolState};
use crate::clock::Seconds;
use crate::error::Refusal;
use crate::policy::RoutingRequest;

const LANES: u64 = 256;
/// Holds after which a pass gives up, shared out among the lanes.
const HOLDS_PER_PASS: usize = 64;
const ROTATED_PER_PASS: usize = 16;
/// Room that comes free during a pass is left to the next, so that those already asked get it first. A waiter stands
/// back only this often, lest a target that is always coming free starve it.
const MAX_DEFERRALS: u8 = 8;
/// A pass runs at least as often as a target prefills this many tokens.
const TICK_TOKENS: f64 = 256.0;

pub type Outcome = Result<Placement, Refusal>;
pub type Deliver = Box<dyn FnOnce(Outcome) + Send>;

/// Lane, order and id.
type Place = (u64, i64, u64);

#[derive(Default)]
pub(super) struct Queue {
    /// By id, which rises with arrival.
    waiters: BTreeMap<u64, Waiter>,
    places: BTreeSet<Place>,
    /// Those not asked yet, because others were waiting when they came.
    fresh: VecDeque<u64>,
    last_id: u64,
    last_rotated: u64,
    bytes: usize,
    closed: bool,
}

struct Waiter {
    routing: RoutingRequest,
    since: Seconds,
    place: Option<Place>,
    deferrals: u8,
    deliver: Deliver,
}

pub struct Pass {
    /// How soon after its rest the next is due, unless a change calls for it sooner.
    pub tick: Option<Seconds>,
    pub decisions: usize,
    holds: usize,
}

impl Pass {
    /// However long the queue and slow the script, asking in vain takes at most a quarter of a core.
    pub fn rest(&self, per_decision: Seconds) -> Seconds {
        3.0 * self.holds as f64 * per_decision
    }
}

/// A place in the queue, given up on drop.
pub struct Ticket {
    state: PoolState,
    id: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.state.take(self.id);
    }
}

impl Pool {
    /// Decides at once if nobody is waiting. `None` means that the request must `wait`.
    pub fn submit(&self, routing: &RoutingRequest, now: Seconds) -> Option<Outcome> {
        if routing.attempt == 1 {
            self.state.fleet.loads.lock().last_arrival = Some(routing.arrival_tokens);
        }
        if self.policy.reads_prompt {
            routing.request.prompt();
        }
        if self.state.waiting() > 0 {
            return None;
        }
        match self.decide(routing, now) {
            Decision::Go(placement) => Some(Ok(placement)),
            Decision::Refuse(refusal) => Some(Err(refusal)),
            Decision::Hold(_) => None,
        }
    }

    /// Joins the queue, to be asked again at once: a change since `submit` signalled nobody, and only a pass knows who
    /// is ahead. A later `pass` calls `deliver`, or drops it if the pool is removed.
    pub fn wait(&self, routing: RoutingRequest, now: Seconds, deliver: Deliver) -> Ticket {
        let queue = &mut *self.state.queue.lock();
        queue.last_id += 1;
        if !queue.closed {
            queue.bytes += routing.request.body.text().len();
            queue.waiters.insert(queue.last_id, Waiter { routing, since: now, place: None, deferrals: 0, deliver });
            queue.fresh.push_back(queue.last_id);
            self.state.fleet.waiting.store(queue.waiters.len(), Ordering::Relaxed);
            self.state.fleet.signal_change();
        }
        Ticket { state: self.state.clone(), id: queue.last_id }
    }

    /// Asks about the waiters again. One caller at a time.
    pub fn pass(&self, now: Seconds) -> Pass {
        let queue = &self.state.queue;
        while let Some(overdue) = { queue.lock().oldest_before(now - self.max_wait) } {
            let message = format!("No worker became free within {} s.", self.max_wait);
            self.state.deliver(overdue, Err(Refusal::unavailable("queue_timeout", message)));
        }

        let releases = {
            let loads = &mut *self.state.fleet.loads.lock();
            loads.slots.iter_mut().for_each(|load| load.held_tokens = 0.0);
            loads.releases
        };
        let fronts = queue.lock().fronts();
        let patience = (HOLDS_PER_PASS / fronts.len().max(1)).max(2);
        let mut next: BinaryHeap<_> =
            fronts.into_iter().map(|(lane, order, id)| Reverse((order, id, lane, 0))).collect();
        let (mut held, mut decisions) = (Vec::new(), 0);
        while let Some(Reverse((order, id, lane, holds))) = next.pop() {
            decisions += 1;
            let holds = holds + usize::from(self.ask_again(id, now, releases, &mut held));
            if let Some((_, order, id)) = queue.lock().behind((lane, order, id)).filter(|_| holds < patience) {
                next.push(Reverse((order, id, lane, holds)));
            }
        }
        let others = queue.lock().rotated_and_fresh(&held);
        decisions += others.len();
        for id in others {
            self.ask_again(id, now, releases, &mut held);
        }
        let holds = held.len();
        queue.lock().rearrange(held);

        while let Some(last) =
            { queue.lock().last_if_over(self.limits.queue_requests, self.limits.queue_bytes.bytes()) }
        {
            self.state.deliver(last, Err(Refusal::too_many("queue_full", "The gateway's queue is full.")));
        }
        let tick = || (TICK_TOKENS / self.state.fleet.loads.lock().typical_rate()).clamp(0.001, 0.025);
        // Even if those held have all left, one more pass is due to clear their `held_tokens`.
        Pass { tick: (holds > 0 || self.state.waiting() > 0).then(tick), decisions, holds }
    }

    /// Says whether it is held again. Its new place takes effect after the pass, so that none is asked twice.
    fn ask_again(&self, id: u64, now: Seconds, releases: u64, held: &mut Vec<Place>) -> bool {
        let read = |waiter: &Waiter| (waiter.routing.clone(), waiter.deferrals);
        let Some((routing, deferrals)) = self.state.queue.lock().waiters.get(&id).map(read) else { return false };
        let since = if held.is_empty() || deferrals == MAX_DEFERRALS { u64::MAX } else { releases };
        let Some(decision) = self.decide_unless_freed(&routing, now, since) else {
            self.state.queue.lock().defer(id);
            return true;
        };
        match decision {
            Decision::Go(placement) => self.state.deliver(id, Ok(placement)),
            Decision::Refuse(refusal) => self.state.deliver(id, Err(refusal)),
            Decision::Hold(Hold { order, flow_key, tentative_claim }) => {
                if let Some(tentative_claim) = tentative_claim {
                    self.state.fleet.loads.lock().slots[tentative_claim.target.slot].held_tokens +=
                        f64::from(tentative_claim.work);
                }
                held.push((flow_key % LANES, sortable(order), id));
                return true;
            }
        }
        false
    }
}

impl PoolState {
    pub fn waiting(&self) -> usize {
        self.fleet.waiting.load(Ordering::Relaxed)
    }

    /// Has the waiters asked again, as after a reload.
    pub fn wake(&self) {
        self.fleet.signal_change();
    }

    /// For a pool that is gone: each waiter has to look for another.
    pub fn close(&self) {
        let emptied = std::mem::replace(&mut *self.queue.lock(), Queue { closed: true, ..Queue::default() });
        self.fleet.waiting.store(0, Ordering::Relaxed);
        self.fleet.changed.notify_one();
        drop(emptied);
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.fleet, &other.fleet)
    }

    fn deliver(&self, id: u64, outcome: Outcome) {
        if let Some(waiter) = self.take(id) {
            (waiter.deliver)(outcome);
        }
    }

    fn take(&self, id: u64) -> Option<Waiter> {
        let queue = &mut *self.queue.lock();
        let waiter = queue.waiters.remove(&id)?;
        waiter.place.inspect(|place| _ = queue.places.remove(place));
        queue.bytes -= waiter.routing.request.body.text().len();
        self.fleet.waiting.store(queue.waiters.len(), Ordering::Relaxed);
        Some(waiter)
    }
}

impl Queue {
    fn oldest_before(&self, deadline: Seconds) -> Option<u64> {
        self.waiters.first_key_value().filter(|(_, waiter)| waiter.since < deadline).map(|(id, _)| *id)
    }

    fn defer(&mut self, id: u64) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        waiter.deferrals += 1;
        self.fresh.extend(waiter.place.is_none().then_some(id));
    }

    fn fronts(&self) -> Vec<Place> {
        let next_lane = |(lane, ..): &Place| self.places.range((lane + 1, i64::MIN, 0)..).next().copied();
        std::iter::successors(self.places.first().copied(), next_lane).collect()
    }

    fn behind(&self, place: Place) -> Option<Place> {
        self.places.range((Bound::Excluded(place), Bound::Unbounded)).next().copied().filter(|next| next.0 == place.0)
    }

    fn rotated_and_fresh(&mut self, picked: &[Place]) -> Vec<u64> {
        let unasked =
            |(id, waiter): (&u64, &Waiter)| waiter.place.filter(|_| picked.iter().all(|a| a.2 != *id)).map(|p| p.2);
        let mut ids = Vec::new();
        if self.places.len() > picked.len() {
            ids.extend(self.waiters.range(self.last_rotated + 1..).filter_map(unasked).take(ROTATED_PER_PASS));
            self.last_rotated = ids.last().copied().unwrap_or(0);
        }
        ids.extend(self.fresh.drain(..));
        ids
    }

    fn rearrange(&mut self, places: Vec<Place>) {
        for place in places {
            let Some(waiter) = self.waiters.get_mut(&place.2).filter(|waiter| waiter.place != Some(place)) else {
                continue;
            };
            waiter.place.replace(place).inspect(|former| _ = self.places.remove(former));
            self.places.insert(place);
        }
    }

    /// The waiter with the highest order, which is the one to shed.
    fn last_if_over(&self, max_waiters: usize, max_bytes: usize) -> Option<u64> {
        let is_over = self.places.len() > max_waiters || self.bytes > max_bytes;
        let lane_before = |(lane, ..): &Place| self.places.range(..(*lane, i64::MIN, 0)).next_back().copied();
        let backs = std::iter::successors(self.places.last().copied().filter(|_| is_over), lane_before);
        backs.map(|(_, order, id)| (order, id)).max().map(|(_, id)| id)
    }
}

/// An integer that sorts as the float does.
fn sortable(order: f64) -> i64 {
    let bits = order.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}
