//! Whether a waiter is worth asking about again. Most are not, since nothing that they wait for has changed.

use crate::clock::Seconds;
use crate::fleet::{Claim, Facts, Fleet};

/// A target with more queued tokens than this is backlogged.
pub const BACKLOGGED_TOKENS: f64 = 256.0;
/// A script may read the clock, so a waiter is also asked whenever its wait has grown by this share, or by this long.
const WAIT_GROWTH: f64 = 0.125;
const MAX_INTERVAL: Seconds = 1.0;
/// So many at the front of a lane are asked whenever a target is free, since they may prefer it to the one that they await.
const NEAR_FRONT: usize = 8;

/// What a waiter was last held for.
#[derive(Clone, Copy)]
pub struct LastHold {
    pub awaited: Option<Awaited>,
    /// The queue's count of reloads then.
    pub generation: u64,
    pub lacks_room: bool,
    pub ask_again_at: Seconds,
}

/// The target that the script found best, as it was then.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub slot: usize,
    pub work: f64,
    state: (u64, bool),
}

impl Awaited {
    pub fn new(claim: &Claim, fleet: &Fleet, now: Seconds) -> Self {
        let slot = claim.target.slot;
        Self { slot, work: claim.work.into(), state: fleet.read(slot, now, state) }
    }
}

impl LastHold {
    /// While every target is backlogged, a change in one frees nobody.
    pub fn still_stands(
        &self,
        generation: u64,
        depth: usize,
        has_free_target: bool,
        fleet: &Fleet,
        now: Seconds,
    ) -> bool {
        let is_unchanged =
            |awaited: Awaited| depth >= NEAR_FRONT && fleet.read(awaited.slot, now, state) == awaited.state;
        generation == self.generation
            && now < self.ask_again_at
            && (!has_free_target || self.awaited.is_none_or(is_unchanged))
    }
}

/// How soon to ask again about one that has waited this long, if nothing changes.
pub fn interval(waited: Seconds, at_least: Seconds) -> Seconds {
    (WAIT_GROWTH * waited).min(MAX_INTERVAL).max(at_least)
}

fn state(facts: Facts) -> (u64, bool) {
    (facts.version(), facts.excess_tokens() > BACKLOGGED_TOKENS)
}
