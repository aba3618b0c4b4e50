//! The order in which one pass asks about the waiters.
//!
//! A pass cannot ask everyone. It takes the lanes' fronts together, and gives up on a lane after a few holds. Then it
//! asks a few more in rotation, for any whom the script tells apart in a way that lanes miss, and last the newcomers.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::line::{Line, Place, Tenant, sortable};
use crate::clock::Seconds;
use crate::fleet::Fleet;
use crate::policy::Side;
use crate::request::mix;

/// Holds after which a pass gives up, shared out among the lanes, but at least `HOLDS_PER_LANE` for each that it asks.
const HOLDS_PER_PASS: usize = 64;
const HOLDS_PER_LANE: usize = 2;
/// With very many lanes, those past this many holds are left to the rotation.
const MAX_HOLDS: usize = 512;
const ROTATED_PER_PASS: usize = 16;

/// A lane's next waiter, and how many of that lane have been held in this pass.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Front {
    /// Its class, and whether it is of the side that does not lead this pass.
    rank: (i64, bool),
    place: Place,
    holds: usize,
    tenant: Tenant,
}

impl Front {
    fn new(place: Place, holds: usize, tenant: Tenant, leading_side: Option<Side>) -> Self {
        Self { rank: (place.class, place.side != leading_side), place, holds, tenant }
    }
}

/// Lanes that go by their orders alone: one tenant's, or everyone's.
#[derive(Default)]
struct Group {
    interactive: BinaryHeap<Reverse<Front>>,
    batch: BinaryHeap<Reverse<Front>>,
    holds: usize,
}

impl Group {
    fn push(&mut self, front: Front) {
        let fronts = if front.place.is_batch { &mut self.batch } else { &mut self.interactive };
        fronts.push(Reverse(front));
    }

    /// Within a class, batch traffic comes last unless it is due.
    fn pop(&mut self, line: &Line, now: Seconds) -> Option<Front> {
        let is_batch_next = match (self.batch.peek(), self.interactive.peek()) {
            (Some(Reverse(batch)), Some(Reverse(other))) if batch.place.class == other.place.class => {
                line.is_batch_due(&batch.tenant, now)
            }
            (Some(Reverse(batch)), Some(Reverse(other))) => batch.place.class < other.place.class,
            (batch, _) => batch.is_some(),
        };
        let fronts = if is_batch_next { &mut self.batch } else { &mut self.interactive };
        fronts.pop().map(|Reverse(front)| front)
    }
}

pub struct Pass {
    pub number: u64,
    /// The last waiter that the rotation has reached.
    pub rotated_to: u64,
    groups: Vec<Group>,
    /// Each group that may have more to ask, by the service that it has had.
    turns: BinaryHeap<Reverse<(i64, usize)>>,
    holds_per_lane: usize,
    leading_side: Option<Side>,
    /// The group and the front that were asked last.
    asked: Option<(usize, Front)>,
    rotations_left: usize,
    newcomers: Option<VecDeque<u64>>,
}

impl Pass {
    /// With `by_tenant`, tenants take turns by their shares, and orders count only within a tenant.
    pub fn new(line: &Line, fleet: &Fleet, by_tenant: bool, number: u64, rotated_to: u64) -> Self {
        let mut groups = Vec::<Group>::new();
        let mut turns = BinaryHeap::new();
        let leading_side = line.leading_side(mix(number));
        for (tenant, fronts) in line.fronts() {
            if by_tenant || groups.is_empty() {
                turns.push(Reverse((served(fleet, tenant), groups.len())));
                groups.push(Group::default());
            }
            let group = groups.last_mut().expect("a group");
            for place in fronts {
                group.push(Front::new(place, 0, tenant.clone(), leading_side));
            }
        }
        let lanes: usize = groups.iter().map(|group| group.interactive.len() + group.batch.len()).sum();
        let holds_per_lane = (HOLDS_PER_PASS / lanes.max(1)).max(HOLDS_PER_LANE);
        let rotations_left = ROTATED_PER_PASS;
        Self {
            number,
            rotated_to,
            groups,
            turns,
            holds_per_lane,
            leading_side,
            asked: None,
            rotations_left,
            newcomers: None,
        }
    }

    /// The next waiter to ask about. `was_held` is what became of the last.
    pub fn next(&mut self, line: &mut Line, fleet: &Fleet, was_held: bool, now: Seconds) -> Option<u64> {
        self.next_in_order(line, fleet, was_held, now)
            .or_else(|| self.next_in_rotation(line))
            .or_else(|| self.newcomers.get_or_insert_with(|| std::mem::take(&mut line.fresh)).pop_front())
    }

    /// How many of its lane have been held ahead of the waiter that `next` gave, if that came in its order.
    pub fn depth(&self) -> Option<usize> {
        self.asked.as_ref().map(|(_, front)| front.holds)
    }

    fn next_in_order(&mut self, line: &Line, fleet: &Fleet, was_held: bool, now: Seconds) -> Option<u64> {
        if let Some((index, Front { place, holds, tenant, .. })) = self.asked.take() {
            let holds_per_group = (MAX_HOLDS / self.groups.len()).max(HOLDS_PER_LANE);
            let group = &mut self.groups[index];
            let holds = holds + usize::from(was_held);
            group.holds += usize::from(was_held);
            if group.holds < holds_per_group {
                self.turns.push(Reverse((served(fleet, &tenant), index)));
            }
            if let Some(place) = line.behind(&tenant, place).filter(|_| holds < self.holds_per_lane) {
                group.push(Front::new(place, holds, tenant, self.leading_side));
            }
        }
        loop {
            let Reverse((_, index)) = self.turns.pop()?;
            if let Some(front) = self.groups[index].pop(line, now) {
                return Some(self.asked.insert((index, front)).1.place.id);
            }
        }
    }

    fn next_in_rotation(&mut self, line: &Line) -> Option<u64> {
        self.rotations_left = self.rotations_left.checked_sub(1)?;
        let next = line.next_unasked(self.rotated_to, self.number);
        self.rotated_to = next.unwrap_or(0);
        if next.is_none() {
            self.rotations_left = 0;
        }
        next
    }
}

/// The tenant for which this is lowest has the next turn.
fn served(fleet: &Fleet, tenant: &Tenant) -> i64 {
    sortable(tenant.as_deref().map_or(0.0, |tenant| fleet.tenants(|tenants| tenants.served(tenant))))
}
