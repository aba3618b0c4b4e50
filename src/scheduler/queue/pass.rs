//! The order in which one pass asks about the waiters.
//!
//! A pass cannot ask everyone. It takes the lanes' fronts together, and gives up on a lane after a few holds. Then it
//! asks a few more in rotation, for any whom the script tells apart in a way that lanes miss, and last the newcomers.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::line::{Line, Place, Tenant};

/// Holds after which a pass gives up, shared out among the lanes, but at least `HOLDS_PER_LANE` for each that it asks.
const HOLDS_PER_PASS: usize = 64;
const HOLDS_PER_LANE: usize = 2;
/// With very many lanes, those past this many holds are left to the rotation.
const MAX_HOLDS: usize = 512;
const ROTATED_PER_PASS: usize = 16;

/// A lane's next waiter, and how many of that lane have been held in this pass.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Front {
    place: Place,
    holds: usize,
    tenant: Tenant,
}

/// Lanes that go by their orders alone: one tenant's, or everyone's.
struct Group {
    fronts: BinaryHeap<Reverse<Front>>,
    holds: usize,
}

pub struct Pass {
    pub number: u64,
    /// The last waiter that the rotation has reached.
    pub rotated_to: u64,
    groups: Vec<Group>,
    /// Each group that may have more to ask, by the service that it has had.
    turns: BinaryHeap<Reverse<(i64, usize)>>,
    holds_per_lane: usize,
    /// The group and the front that were asked last.
    asked: Option<(usize, Front)>,
    rotations_left: usize,
    newcomers: Option<VecDeque<u64>>,
}

impl Pass {
    /// With `by_tenant`, tenants take turns by their shares, and orders count only within a tenant.
    pub fn new(line: &Line, by_tenant: bool, number: u64, rotated_to: u64) -> Self {
        let mut groups = Vec::<Group>::new();
        let mut turns = BinaryHeap::new();
        for (tenant, fronts) in line.fronts() {
            let fronts = fronts.map(|place| Reverse(Front { place, holds: 0, tenant: tenant.clone() }));
            match groups.first_mut().filter(|_| !by_tenant) {
                Some(everyone) => everyone.fronts.extend(fronts),
                None => {
                    turns.push(Reverse((line.served(tenant), groups.len())));
                    groups.push(Group { fronts: fronts.collect(), holds: 0 });
                }
            }
        }
        let lanes: usize = groups.iter().map(|group| group.fronts.len()).sum();
        let holds_per_lane = (HOLDS_PER_PASS / lanes.max(1)).max(HOLDS_PER_LANE);
        let rotations_left = ROTATED_PER_PASS;
        Self { number, rotated_to, groups, turns, holds_per_lane, asked: None, rotations_left, newcomers: None }
    }

    /// The next waiter to ask about. `was_held` is what became of the last.
    pub fn next(&mut self, line: &mut Line, was_held: bool) -> Option<u64> {
        self.next_in_order(line, was_held)
            .or_else(|| self.next_in_rotation(line))
            .or_else(|| self.newcomers.get_or_insert_with(|| std::mem::take(&mut line.fresh)).pop_front())
    }

    /// How many of its lane have been held ahead of the waiter that `next` gave, if that came in its order.
    pub fn depth(&self) -> Option<usize> {
        self.asked.as_ref().map(|(_, front)| front.holds)
    }

    fn next_in_order(&mut self, line: &Line, was_held: bool) -> Option<u64> {
        if let Some((index, Front { place, holds, tenant })) = self.asked.take() {
            let holds_per_group = (MAX_HOLDS / self.groups.len()).max(HOLDS_PER_LANE);
            let group = &mut self.groups[index];
            let holds = holds + usize::from(was_held);
            group.holds += usize::from(was_held);
            if group.holds < holds_per_group {
                self.turns.push(Reverse((line.served(&tenant), index)));
            }
            if let Some(place) = line.behind(&tenant, place).filter(|_| holds < self.holds_per_lane) {
                group.fronts.push(Reverse(Front { place, holds, tenant }));
            }
        }
        loop {
            let Reverse((_, index)) = self.turns.pop()?;
            if let Some(Reverse(front)) = self.groups[index].fronts.pop() {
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
