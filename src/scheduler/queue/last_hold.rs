//! Whether a waiter is worth asking about again. Most are not, since nothing that they wait for has changed.

use crate::clock::Seconds;
use crate::fleet::{Claim, Facts, Fleet};
use crate::scheduler::decision::{Hold, HoldCause};

/// A target with more queued tokens than this is backlogged.
pub const BACKLOGGED_TOKENS: f64 = 256.0;
/// A script may read the clock, so a waiter is also asked whenever its wait has grown by this share, or by this long.
const WAIT_GROWTH: f64 = 0.125;
const MAX_INTERVAL: Seconds = 1.0;
/// Room in a cache comes free in the course of seconds. Those that wait for it are asked together, at multiples of this.
const MIN_INTERVAL_FOR_ROOM: Seconds = 0.1;
/// So many at the front of a lane are asked whenever a target is free, since they may prefer it to the one that they await.
const NEAR_FRONT: usize = 8;

/// What a waiter was last held for.
#[derive(Clone, Copy)]
pub struct LastHold {
    pub awaited: Option<Awaited>,
    /// The queue's count of reloads then.
    pub generation: u64,
    pub lacks_room: bool,
    /// The fleet as the script saw it, if nothing else can change the verdict.
    pub outlook: Option<Outlook>,
    pub asked_at: Seconds,
    pub ask_again_at: Seconds,
}

/// Enough of a fleet's state to tell that asking again would be in vain.
#[derive(Clone, Copy)]
pub struct Outlook {
    pub changes: u64,
    /// Time alone frees a target, as it works off its prefill.
    pub free_targets: SlotSet,
    /// Whether a request has arrived since the last pass, which could take what a waiter has the better right to.
    pub has_newcomers: bool,
    /// The prefill that those ahead of the waiter are held with, which changes when it moves in its lane.
    pub held_tokens: f64,
}

/// Some of a pool's slots. In a pool of over 64, several share each bit.
#[derive(Clone, Copy, Default)]
pub struct SlotSet {
    bits: u64,
    count: usize,
}

impl SlotSet {
    pub fn with(self, slot: usize) -> Self {
        Self { bits: self.bits | 1 << (slot % 64), count: self.count + 1 }
    }

    fn is_within(self, other: Self) -> bool {
        self.bits & !other.bits == 0 && self.count <= other.count
    }
}

/// The target that the script found best, as it was then.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub slot: usize,
    pub work: f64,
    state: (u64, bool),
    last_pick: u64,
    /// How long its prefill would last, were it given no more.
    busy_for: Seconds,
}

impl Awaited {
    pub fn new(claim: &Claim, fleet: &Fleet, now: Seconds) -> Self {
        let slot = claim.target.slot;
        fleet.read(slot, now, |facts| Self {
            slot,
            work: claim.work.into(),
            state: state(facts),
            last_pick: facts.last_pick(),
            busy_for: busy_for(facts),
        })
    }

    /// Whether it was backlogged and still is, with no more work. It has then only become a better choice.
    fn is_working_off(&self, fleet: &Fleet, now: Seconds) -> bool {
        self.busy_for > 0.0 && fleet.read(self.slot, now, |it| busy_for(it) > 0.0 && it.last_pick() == self.last_pick)
    }
}

impl LastHold {
    /// `depth` is how many of its lane are ahead of it. While every target is backlogged, a change in one frees nobody.
    pub fn still_stands(&self, generation: u64, depth: usize, outlook: Outlook, fleet: &Fleet, now: Seconds) -> bool {
        if generation != self.generation || now >= self.ask_again_at {
            return false;
        }
        let is_unchanged =
            |awaited: Awaited| depth >= NEAR_FRONT && fleet.read(awaited.slot, now, state) == awaited.state;
        self.outlook.is_some_and(|then| self.holds_between(then, outlook, fleet, now))
            || (depth > 0 && (outlook.free_targets.count == 0 || self.awaited.is_none_or(is_unchanged)))
    }

    /// Whether nothing that could end the hold has happened between two outlooks.
    fn holds_between(&self, then: Outlook, outlook: Outlook, fleet: &Fleet, now: Seconds) -> bool {
        if self.lacks_room {
            return !outlook.has_newcomers && now < self.asked_at + MIN_INTERVAL_FOR_ROOM;
        }
        outlook.held_tokens == then.held_tokens
            && outlook.free_targets.is_within(then.free_targets)
            && (outlook.changes == then.changes || self.awaited.is_some_and(|it| it.is_working_off(fleet, now)))
    }
}

/// When to ask again about one that has `waited` until `now`, if nothing changes.
pub fn next_ask(
    hold: &Hold,
    awaited: Option<Awaited>,
    depth: usize,
    waited: Seconds,
    tick: Seconds,
    now: Seconds,
) -> Seconds {
    let growth = WAIT_GROWTH * waited;
    let after = |at_least: Seconds| now + growth.max(at_least).min(MAX_INTERVAL);
    let in_step = |time: Seconds| (time / MIN_INTERVAL_FOR_ROOM).round() * MIN_INTERVAL_FOR_ROOM;
    match (hold.cause, awaited) {
        (HoldCause::Room, _) if depth == 0 => in_step(after(MIN_INTERVAL_FOR_ROOM)),
        // These wait for minutes, and go before the first of their lane only if they fit where it does not.
        (HoldCause::Room, _) => in_step(now + growth.max(MAX_INTERVAL)),
        // The script may let it go before its target is free, but by half way that target has lost no time.
        (HoldCause::Policy, Some(awaited)) if !hold.is_timed => after(tick.max(awaited.busy_for / 2.0)),
        _ => after(tick),
    }
}

/// The time until a target is no longer backlogged.
pub fn busy_for(facts: Facts) -> Seconds {
    (facts.excess_tokens() - BACKLOGGED_TOKENS).max(0.0) / facts.prefill_rate()
}

fn state(facts: Facts) -> (u64, bool) {
    (facts.version(), facts.excess_tokens() > BACKLOGGED_TOKENS)
}
