//! Whether a waiter is worth asking about again. Most are not, since nothing that they wait for has changed.

use crate::clock::Seconds;
use crate::fleet::{Claim, Facts, Fleet};
use crate::scheduler::decision::{Hold, HoldCause};

/// A target with more queued tokens than this is backlogged.
pub const BACKLOGGED_TOKENS: f64 = 256.0;
/// A script may read the clock, so a waiter is also asked whenever its wait has grown by this share, or by this long.
const WAIT_GROWTH: f64 = 0.125;
const MAX_INTERVAL: Seconds = 1.0;
/// Room in a cache comes free in the course of seconds, and the end of each turn has the front asked anyway.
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
    pub ask_again_at: Seconds,
}

/// Enough of a fleet's state to tell that asking again would be in vain.
#[derive(Clone, Copy, PartialEq)]
pub struct Outlook {
    pub changes: u64,
    /// Time alone frees a target, as it works off its prefill.
    pub free_targets: usize,
    /// The prefill that those ahead of the waiter are held with, which changes when it moves in its lane.
    pub held_tokens: f64,
}

/// The target that the script found best, as it was then.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub slot: usize,
    pub work: f64,
    state: (u64, bool),
    /// How long its prefill would last, were it given no more.
    busy_for: Seconds,
}

impl Awaited {
    pub fn new(claim: &Claim, fleet: &Fleet, now: Seconds) -> Self {
        let slot = claim.target.slot;
        let (state, busy_for) = fleet.read(slot, now, |facts| (state(facts), busy_for(facts)));
        Self { slot, work: claim.work.into(), state, busy_for }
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
        self.outlook == Some(outlook)
            || (depth > 0 && (outlook.free_targets == 0 || self.awaited.is_none_or(is_unchanged)))
    }
}

/// How soon to ask again about one that has waited this long, if nothing changes.
pub fn interval(hold: &Hold, awaited: Option<Awaited>, waited: Seconds, at_least: Seconds) -> Seconds {
    let at_least = match (hold.cause, awaited) {
        (HoldCause::Room, _) => MIN_INTERVAL_FOR_ROOM,
        // The script may let it go before its target is free, but by half way that target has lost no time.
        (HoldCause::Policy, Some(awaited)) if !hold.is_timed => at_least.max(awaited.busy_for / 2.0),
        _ => at_least,
    };
    (WAIT_GROWTH * waited).max(at_least).min(MAX_INTERVAL)
}

/// The time until a target is no longer backlogged.
pub fn busy_for(facts: Facts) -> Seconds {
    (facts.excess_tokens() - BACKLOGGED_TOKENS).max(0.0) / facts.prefill_rate()
}

fn state(facts: Facts) -> (u64, bool) {
    (facts.version(), facts.excess_tokens() > BACKLOGGED_TOKENS)
}
