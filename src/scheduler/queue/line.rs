//! Who waits, and in what order.
//!
//! Waiters that look alike to the script share a lane, in which the lowest order is first. A busy rank therefore stalls
//! only its own lane. Each tenant has lanes of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::hold_log::HoldLog;
use super::last_hold::LastHold;
use crate::clock::Seconds;
use crate::config::Limits;
use crate::policy::{RoutingRequest, Side};
use crate::scheduler::decision::Outcome;

/// Batch traffic that has waited this long gets a turn after so many of its tenant's other requests.
const BATCH_PATIENCE: Seconds = 5.0;
const TURNS_BEFORE_BATCH: u32 = 9;

/// The side that leads a pass is drawn from this many of the oldest waiters.
const SIDES_DRAWN_FROM: usize = 256;

pub type Deliver = Box<dyn FnOnce(Outcome) + Send>;
pub type Tenant = Option<Arc<str>>;

#[derive(Default)]
pub struct Queue {
    pub(super) line: Mutex<Line>,
    /// The number of waiters, for those who must not take the lock.
    pub(super) length: AtomicUsize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.length.load(Ordering::Relaxed)
    }

    pub fn waiting_for_room(&self) -> usize {
        self.line.lock().waiters.values().filter(|waiter| waiter.last_hold.is_some_and(|hold| hold.lacks_room)).count()
    }

    /// By slot, the prefill that the last pass left waiting for each target.
    pub fn held_tokens(&self) -> Option<Arc<Vec<f64>>> {
        self.line.lock().held_tokens.clone()
    }
}

/// A place in a lane. Equal orders keep their order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub class: i64,
    pub is_batch: bool,
    /// Two policies' orders cannot be compared.
    pub side: Option<Side>,
    order: i64,
    pub id: u64,
    pub lane: u64,
}

pub struct Waiter {
    pub routing: RoutingRequest,
    pub deliver: Deliver,
    pub deferrals: u8,
    /// The number of the pass that last came to it.
    pub asked_in: u64,
    pub last_hold: Option<LastHold>,
    pub log: Arc<HoldLog>,
    /// The count of turns when it last stood back.
    deferred_at_turn: u64,
    since: Seconds,
    place: Option<Place>,
}

#[derive(Default)]
struct Account {
    /// Each lane that has a waiter, by its flow key.
    lanes: BTreeMap<u64, BTreeSet<Place>>,
    share: f64,
    /// Those of its waiters that have a place, and their bodies.
    requests: usize,
    bytes: usize,
    /// Its batch requests that wait, and since when there have always been some.
    batch_waiters: usize,
    batch_since: Seconds,
    turns_since_batch: u32,
}

#[derive(Default)]
pub struct Line {
    /// By id, which rises with arrival.
    pub waiters: BTreeMap<u64, Waiter>,
    /// Those not asked yet, because others were waiting when they came.
    pub fresh: VecDeque<u64>,
    pub held_tokens: Option<Arc<Vec<f64>>>,
    pub is_closed: bool,
    /// Counts the new versions of the pool.
    pub generation: u64,
    accounts: BTreeMap<Tenant, Account>,
    batch_waiters: usize,
    /// Counts the waiters that have been given their targets.
    turns: u64,
    last_id: u64,
}

impl Place {
    pub fn new(class: f64, routing: &RoutingRequest, order: f64, id: u64, lane: u64) -> Self {
        let (is_batch, side) = (routing.request.is_batch, routing.side);
        Self { class: sortable(class), is_batch, side, order: sortable(order), id, lane }
    }
}

impl Waiter {
    fn bytes(&self) -> usize {
        self.routing.request.body.size()
    }
}

impl Line {
    /// Gives the new waiter's id.
    pub fn push(
        &mut self,
        routing: RoutingRequest,
        share: f64,
        deliver: Deliver,
        log: Arc<HoldLog>,
        now: Seconds,
    ) -> u64 {
        self.last_id += 1;
        if !self.is_closed {
            let account = self.accounts.entry(routing.request.tenant.clone()).or_default();
            account.share = share;
            if routing.request.is_batch {
                if account.batch_waiters == 0 {
                    account.batch_since = now;
                }
                account.batch_waiters += 1;
                self.batch_waiters += 1;
            }
            let waiter = Waiter {
                routing,
                deliver,
                deferrals: 0,
                deferred_at_turn: 0,
                asked_in: 0,
                last_hold: None,
                log,
                since: now,
                place: None,
            };
            self.waiters.insert(self.last_id, waiter);
            self.fresh.push_back(self.last_id);
        }
        self.last_id
    }

    pub fn remove(&mut self, id: u64) -> Option<Waiter> {
        self.put(id, None);
        let waiter = self.waiters.remove(&id)?;
        let request = &waiter.routing.request;
        if let Some(account) = self.accounts.get_mut(&request.tenant).filter(|_| request.is_batch) {
            account.batch_waiters -= 1;
            self.batch_waiters -= 1;
        }
        Some(waiter)
    }

    /// Moves a waiter to a place, or out of its lane.
    pub fn put(&mut self, id: u64, place: Option<Place>) {
        let Some(waiter) = self.waiters.get_mut(&id).filter(|waiter| waiter.place != place) else { return };
        let Some(account) = self.accounts.get_mut(&waiter.routing.request.tenant) else { return };
        if let Some(former) = std::mem::replace(&mut waiter.place, place) {
            let lane = account.lanes.entry(former.lane).or_default();
            lane.remove(&former);
            if lane.is_empty() {
                account.lanes.remove(&former.lane);
            }
            account.requests -= 1;
            account.bytes -= waiter.bytes();
        }
        if let Some(place) = place {
            account.lanes.entry(place.lane).or_default().insert(place);
            account.requests += 1;
            account.bytes += waiter.bytes();
        }
    }

    /// Has a waiter that has no place yet asked again in the next pass.
    pub fn defer(&mut self, id: u64) {
        let is_contested = self.is_contested();
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        // Standing back is not in vain if another has had a turn since, and a tenant past its share must go on doing so.
        if std::mem::replace(&mut waiter.deferred_at_turn, self.turns) != self.turns
            && is_contested
            && waiter.place.is_some()
        {
            waiter.deferrals = 0;
        }
        waiter.deferrals += 1;
        if waiter.place.is_none() {
            self.fresh.push_back(id);
        }
    }

    /// Notes that a waiter has been given its targets.
    pub fn note_turn(&mut self, routing: &RoutingRequest) {
        self.turns += 1;
        let Some(account) = self.accounts.get_mut(&routing.request.tenant) else { return };
        account.turns_since_batch =
            if routing.request.is_batch { 0 } else { account.turns_since_batch.saturating_add(1) };
    }

    /// Whether several tenants are waiting, or batch traffic is.
    pub fn is_contested(&self) -> bool {
        self.has_batch() || self.fronts().nth(1).is_some()
    }

    /// The side of a waiter that `draw` picks, so that each side leads as often as its part of the queue.
    pub fn leading_side(&self, draw: u64) -> Option<Side> {
        let (_, any) = self.waiters.first_key_value()?;
        any.routing.side?;
        self.waiters.values().nth(draw as usize % self.waiters.len().min(SIDES_DRAWN_FROM))?.routing.side
    }

    pub fn has_batch(&self) -> bool {
        self.batch_waiters > 0
    }

    /// Whether the tenant's batch traffic is to go before its other requests, lest it starve.
    pub fn is_batch_due(&self, tenant: &Tenant, now: Seconds) -> bool {
        let Some(account) = self.accounts.get(tenant) else { return false };
        account.turns_since_batch >= TURNS_BEFORE_BATCH && now - account.batch_since >= BATCH_PATIENCE
    }

    /// Each tenant that has a lane, with the first of each of its lanes.
    pub fn fronts(&self) -> impl Iterator<Item = (&Tenant, impl Iterator<Item = Place>)> {
        let waiting = self.accounts.iter().filter(|(_, account)| account.requests > 0);
        waiting.map(|(tenant, account)| (tenant, account.lanes.values().filter_map(BTreeSet::first).copied()))
    }

    pub fn behind(&self, tenant: &Tenant, place: Place) -> Option<Place> {
        let lane = self.accounts.get(tenant)?.lanes.get(&place.lane)?;
        lane.range((Bound::Excluded(place), Bound::Unbounded)).next().copied()
    }

    /// The next of those after `id` who have a place, and were not asked in pass number `pass`.
    pub fn next_unasked(&self, id: u64, pass: u64) -> Option<u64> {
        let mut later = self.waiters.range(id + 1..);
        later.find(|(_, waiter)| waiter.place.is_some() && waiter.asked_in != pass).map(|(id, _)| *id)
    }

    pub fn oldest_before(&self, deadline: Seconds) -> Option<u64> {
        self.waiters.first_key_value().filter(|(_, waiter)| waiter.since < deadline).map(|(id, _)| *id)
    }

    /// The waiter to shed if the queue is too long: the highest order among the tenants that are over their share of it.
    pub fn surplus(&self, limits: &Limits) -> Option<u64> {
        let waiting = || self.accounts.values().filter(|account| account.requests > 0);
        let last_over = |size: fn(&Account) -> usize, limit: usize| {
            if waiting().map(size).sum::<usize>() <= limit {
                return None;
            }
            let for_each_share = limit as f64 / waiting().map(|account| account.share).sum::<f64>();
            let over = waiting().filter(|account| size(account) as f64 > for_each_share * account.share);
            over.flat_map(|account| account.lanes.values().filter_map(BTreeSet::last)).max().map(|place| place.id)
        };
        last_over(|account| account.requests, limits.queue_requests)
            .or_else(|| last_over(|account| account.bytes, limits.queue_bytes.bytes()))
    }
}

/// An integer that sorts as the float does.
pub fn sortable(number: f64) -> i64 {
    let bits = number.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}
