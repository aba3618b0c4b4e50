//! The sessions' contexts that one target holds, in the order in which its engine would evict them.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::context::Footprint;
use crate::clock::Seconds;

/// Beyond this many paused contexts on a target, the oldest are taken for evicted.
const MAX_PAUSED: usize = 4096;

struct Paused {
    footprint: Footprint,
    since: Seconds,
}

#[derive(Default)]
pub struct Residents {
    /// The tokens of the contexts that are running or expected back, with each shared prefix counted once.
    live_tokens: f64,
    /// How many of those contexts have each prefix.
    prefixes: HashMap<u64, u32>,
    /// Oldest first.
    paused: VecDeque<Paused>,
    /// The first so many of them have been away for too long to be waited for, and these are their own tokens.
    lapsed: usize,
    lapsed_tokens: f64,
}

impl Residents {
    pub fn live_tokens(&self) -> f64 {
        self.live_tokens
    }

    /// Oldest first, each with the time at which it paused.
    pub fn paused(&self) -> impl Iterator<Item = (Footprint, Seconds)> {
        self.paused.iter().map(|paused| (paused.footprint, paused.since))
    }

    pub fn holds(&self, anchor: u64) -> bool {
        self.position(anchor).is_some()
    }

    /// What a new context would add to `live_tokens`.
    pub fn need(&self, footprint: &Footprint) -> f64 {
        let prefix_tokens = if self.prefixes.contains_key(&footprint.prefix) { 0 } else { footprint.prefix_tokens };
        f64::from(footprint.own_tokens + prefix_tokens)
    }

    pub fn start(&mut self, footprint: &Footprint) {
        self.live_tokens += self.need(footprint);
        *self.prefixes.entry(footprint.prefix).or_default() += 1;
    }

    /// A running context is to be waited for, with its answer.
    pub fn pause(&mut self, mut footprint: Footprint, output_tokens: u32, now: Seconds) {
        footprint.own_tokens += output_tokens;
        self.live_tokens += f64::from(output_tokens);
        self.paused.push_back(Paused { footprint, since: now });
    }

    /// A running or paused context stops counting.
    pub fn stop(&mut self, footprint: &Footprint) {
        match self.prefixes.get_mut(&footprint.prefix) {
            Some(users @ 2..) => *users -= 1,
            _ => _ = self.prefixes.remove(&footprint.prefix),
        }
        self.live_tokens -= self.need(footprint);
    }

    /// Takes out a paused context whose next turn has come. Gives the size of cache that it took to keep it until now.
    pub fn resume(&mut self, anchor: u64) -> Option<f64> {
        let position = self.position(anchor)?;
        let older: f64 = self.paused.range(..position).map(|paused| f64::from(paused.footprint.own_tokens)).sum();
        let depth = self.live_tokens + self.lapsed_tokens - older;
        self.remove(position);
        Some(depth)
    }

    /// Stops waiting for the contexts that paused before `deadline`, and forgets the oldest until the rest fit.
    pub fn expire(&mut self, deadline: Seconds, capacity: f64) {
        while let Some(footprint) = self.paused.get(self.lapsed).filter(|it| it.since < deadline).map(|it| it.footprint)
        {
            self.stop(&footprint);
            self.lapsed += 1;
            self.lapsed_tokens += f64::from(footprint.own_tokens);
        }
        while self.paused.len() > MAX_PAUSED
            || (!self.paused.is_empty() && self.live_tokens + self.lapsed_tokens > capacity)
        {
            self.remove(0);
        }
    }

    fn position(&self, anchor: u64) -> Option<usize> {
        self.paused.iter().rposition(|paused| paused.footprint.anchor == anchor)
    }

    fn remove(&mut self, position: usize) {
        let Some(Paused { footprint, .. }) = self.paused.remove(position) else { return };
        if position < self.lapsed {
            self.lapsed -= 1;
            self.lapsed_tokens -= f64::from(footprint.own_tokens);
        } else {
            self.stop(&footprint);
        }
    }
}
