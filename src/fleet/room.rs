//! Counts each live session's context against its target, running or paused, and says where another would fit.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::capacity;
use super::context::{Footprint, History};
use super::loads::Loads;
use super::prefix::Match;
use super::sessions::Session;
use super::state::Fleet;
use super::turn::Turn;
use super::worker::Target;
use crate::clock::Seconds;
use crate::request::Prompt;

/// The part of a cache that new sessions may fill. The rest is for those in it to grow into.
const FILL: f64 = 0.95;
/// Caches are worth keeping anyone out for only if the fleet serves about as much as it could without them: this share of
/// each target's prefill rate. A saturated target is asked for more than it serves, so less will do there.
const LEAST_DEMAND: f64 = 0.8;
const LEAST_SATURATED_DEMAND: f64 = 0.55;
/// The room of a target whose cache needs no protecting.
const AMPLE: f64 = 1e12;

/// What a pool knows of the session that a prompt belongs to.
#[derive(Clone, Copy)]
pub struct Recognised {
    pub footprint: Footprint,
    pub history: History,
    /// The share of such prompts that continue an earlier turn.
    pub return_rate: f64,
    /// The slot of the target that should still hold its context.
    pub home: Option<usize>,
}

impl Loads {
    pub(super) fn begin_turn(&mut self, slot: usize, lease: u64, footprint: Footprint, now: Seconds) {
        let session = self.sessions.begin_turn(&footprint, now);
        let history = session.map_or(History { started: now, ..History::default() }, |session| session.history);
        let resumed = session.zip(footprint.previous).and_then(|(Session { home, .. }, anchor)| {
            self.slots[home].residents.resume(anchor).filter(|_| home == slot)
        });
        let load = &mut self.slots[slot];
        let probe = resumed.map(|tokens| self.sessions.capacity.probe(tokens / load.kv_tokens));
        load.residents.start(&footprint);
        self.expire(slot, now);
        let expected = f64::from(history.tokens.min(footprint.tokens()).saturating_sub(footprint.prefix_tokens));
        self.slots[slot].turns.insert(lease, Turn { footprint, history, probe, expected, output_tokens: 0 });
    }

    /// A turn that was never answered leaves nothing to wait for.
    pub(super) fn end_turn(&mut self, slot: usize, turn: &Turn, is_answered: bool) {
        let residents = &mut self.slots[slot].residents;
        if !is_answered {
            return residents.stop(&turn.footprint);
        }
        let history = turn.history_at_end(self.now);
        residents.pause(turn.footprint, history.tokens - turn.footprint.tokens(), self.now);
        self.sessions.end_turn(&turn.footprint, Session { history, home: slot });
        if let Some(probe) = turn.probe {
            self.sessions.capacity.add(probe);
        }
        // In an overfull cache, the next request in the engine's queue takes this one's place at once.
        self.expire(slot, self.now);
    }

    pub(super) fn expire(&mut self, slot: usize, now: Seconds) {
        let load = &mut self.slots[slot];
        let limit = self.sessions.capacity.limit().unwrap_or(capacity::MOST);
        load.residents.expire(now - self.sessions.horizon().unwrap_or(0.0), limit * load.kv_tokens);
    }

    /// The limit on each cache, as a multiple of its reported size, if sessions are to be kept within it.
    fn protected_limit(&mut self, now: Seconds) -> Option<f64> {
        let limit = self.sessions.capacity.limit()?;
        let (mut saturated, mut unsaturated) = (0.0, 0.0);
        for facts in (0..self.slots.len()).map(|slot| self.facts(slot, now)).filter(|facts| facts.live_tokens() > 0.0) {
            if facts.saturation() > 0.5 {
                saturated += 1.0;
            } else {
                unsaturated += 1.0;
            }
        }
        let demand = self.sessions.uncached_demand(now);
        let least = saturated * LEAST_SATURATED_DEMAND + unsaturated * LEAST_DEMAND;
        if demand > least * self.speed.likely_rate(self.sessions.overloaded_rate) {
            return Some(limit);
        }
        // Whole answers show no prefill rate. But a fleet that loses contexts and keeps requests waiting is serving all
        // that it can unprotected, so protection is worth having for as long as it serves more.
        if saturated > unsaturated {
            self.sessions.overloaded_rate = Some(demand / (LEAST_DEMAND * (saturated + unsaturated)));
        }
        None
    }
}

impl Fleet {
    /// `None` for a prompt that is too short to follow. `matched` is corrected, since the index knows neither that a
    /// running context cannot be evicted nor that a cache can be larger or smaller than it says.
    pub fn recognise(
        &self,
        prompt: &Prompt,
        matched: &mut Match,
        id: Option<u64>,
        waited: Seconds,
    ) -> Option<Recognised> {
        let loads = self.loads.lock();
        let footprint = Footprint::of(prompt, matched.shared_tokens, |anchor| loads.sessions.get(anchor).is_some())?;
        let footprint = Footprint { session: id, waited, ..footprint };
        let session = loads.sessions.of(&footprint);
        let is_held =
            |home: &usize| footprint.previous.is_some_and(|anchor| loads.slots[*home].residents.holds(anchor));
        let home = session.map(|session| session.home).filter(is_held);
        let history = session.map(|session| session.history).unwrap_or_default();
        let return_rate = loads.sessions.return_rate(footprint.kind);
        let is_guessed = self.live_feeds.load(Ordering::Relaxed) == 0;
        if let Some(home) = home.filter(|home| is_guessed && matched.cached_tokens(*home) < footprint.continued_tokens)
        {
            matched.raise(home, history.tokens.min(prompt.tokens - 1));
        }
        // A low limit alone may only mean that other prompts fill the caches, which the index does count.
        let is_kept_out = home.is_none() && loads.sessions.horizon().is_some_and(|horizon| waited > horizon);
        if is_guessed && is_kept_out && loads.sessions.capacity.is_overstated() {
            matched.cap(footprint.prefix_tokens);
        }
        Some(Recognised { footprint, history, return_rate, home })
    }

    /// What would be left of each target's cache with this session in it too. A session always has room where its
    /// context is, and on a target that has no other.
    pub fn room(&self, targets: &[Target], session: Option<&Recognised>, now: Seconds) -> Arc<[f64]> {
        let mut loads = self.loads.lock();
        let Some(limit) = loads.protected_limit(now) else { return targets.iter().map(|_| AMPLE).collect() };
        let room = |target: &Target| {
            loads.expire(target.slot, now);
            let load = &loads.slots[target.slot];
            let live = load.residents.live_tokens();
            let free = FILL * limit * load.kv_tokens - live;
            match session {
                Some(session) if session.home == Some(target.slot) || live == 0.0 => free.max(0.0),
                Some(session) => free - load.residents.need(&session.footprint),
                None => free,
            }
        };
        targets.iter().map(room).collect()
    }
}
