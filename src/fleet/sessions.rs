//! What a pool has learned of its sessions: where each was last, how long they pause, and which kinds come back.

use std::num::NonZeroUsize;

use foldhash::fast::RandomState;
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::capacity::Capacity;
use super::context::{Footprint, History};
use crate::clock::Seconds;

const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const MAX_KINDS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// The least weight of one prompt in its kind's rate of return, and in the time from turn to turn.
const GAIN: f64 = 0.01;
/// A kind of prompt starts as if this many had not come back.
const DOUBTS: u32 = 8;
const PAUSES_KEPT: usize = 256;
const PAUSES_PER_ESTIMATE: usize = 16;
/// A session is waited for this many times as long as this share of pauses last.
const HORIZON_MARGIN: f64 = 1.2;
const USUAL_PAUSES: f64 = 0.95;

/// A session between two turns.
#[derive(Clone, Copy)]
pub struct Session {
    pub history: History,
    /// The slot of the target that served its last turn.
    pub home: usize,
}

/// The share of recent prompts that continue an earlier turn.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Returns {
    rate: f64,
    prompts: u32,
}

impl Returns {
    /// Every session's first turn is new, so the earliest prompts say least. Weights that grow with the count let a small
    /// fleet learn in a few dozen turns.
    fn with(self, is_return: bool) -> Self {
        let prompts = self.prompts.saturating_add(1);
        let gain = GAIN.max(2.0 / (f64::from(prompts) + f64::from(DOUBTS)));
        Self { rate: self.rate + gain * (f64::from(is_return) - self.rate), prompts }
    }
}

pub struct Sessions {
    by_anchor: LruCache<u64, Session, RandomState>,
    /// The anchor of the last turn under each id that clients have given.
    by_id: LruCache<u64, u64, RandomState>,
    /// By kind of prompt.
    returns: LruCache<u64, Returns, RandomState>,
    /// A ring.
    pauses: Vec<Seconds>,
    seen_pauses: usize,
    horizon: Option<Seconds>,
    /// The mean time from one turn of a session to its next.
    cycle: Seconds,
    /// The recent turns' own tokens, cached or not, as of `at`. They fade over the `window`.
    recent_tokens: f64,
    at: Seconds,
    /// The prefill rate that a target's work implied when the pool was last overloaded with no session kept out.
    pub overloaded_rate: Option<f64>,
    pub capacity: Capacity,
}

/// What holds of a pool's sessions as a whole.
#[derive(Serialize, Deserialize)]
pub struct Habits {
    returns: Vec<(u64, Returns)>,
    pauses: Vec<Seconds>,
    cycle: Seconds,
    recent_tokens: f64,
    overloaded_rate: Option<f64>,
    capacity: Capacity,
}

impl Habits {
    /// As `Sessions::experience`.
    pub fn experience(&self) -> usize {
        self.pauses.len()
    }
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            by_anchor: LruCache::unbounded_with_hasher(RandomState::default()),
            by_id: LruCache::unbounded_with_hasher(RandomState::default()),
            returns: LruCache::unbounded_with_hasher(RandomState::default()),
            pauses: Vec::new(),
            seen_pauses: 0,
            horizon: None,
            cycle: 0.0,
            recent_tokens: 0.0,
            at: 0.0,
            overloaded_rate: None,
            capacity: Capacity::default(),
        }
    }
}

impl Sessions {
    pub fn get(&self, anchor: u64) -> Option<&Session> {
        self.by_anchor.peek(&anchor)
    }

    /// The session that a turn belongs to: by its prompt, or else by its id, as after its history was summarised.
    pub fn of(&self, footprint: &Footprint) -> Option<&Session> {
        self.get(footprint.previous.or_else(|| self.by_id.peek(&footprint.session?).copied())?)
    }

    pub fn return_rate(&self, kind: u64) -> f64 {
        self.returns.peek(&kind).map_or(0.0, |returns| returns.rate)
    }

    /// How long a paused session is expected back, once some have come back.
    pub fn horizon(&self) -> Option<Seconds> {
        self.horizon
    }

    /// The prompt tokens a second that the pool would have to prefill if it kept no session's context.
    pub fn uncached_demand(&self, now: Seconds) -> f64 {
        self.window().map_or(0.0, |window| self.recent_tokens * ((self.at - now).min(0.0) / window).exp() / window)
    }

    /// Long enough for most sessions to send a turn, whether their time goes in pausing or in running.
    fn window(&self) -> Option<Seconds> {
        self.horizon.map(|horizon| horizon.max(self.cycle))
    }

    /// Notes that a turn has been sent, and gives its session so far.
    pub fn begin_turn(&mut self, footprint: &Footprint, now: Seconds) -> Option<Session> {
        let session = self.of(footprint).copied();
        let continued = footprint.previous.and_then(|anchor| self.by_anchor.pop(&anchor));
        let returns = self.returns.peek(&footprint.kind).copied().unwrap_or_default();
        put_within(&mut self.returns, MAX_KINDS, footprint.kind, returns.with(footprint.previous.is_some()));
        if let Some(Session { history, .. }) = continued {
            self.saw_pause(now - footprint.waited - history.ended);
            let gain = GAIN.max(1.0 / self.seen_pauses as f64);
            self.cycle += gain * ((now - history.started) / f64::from(history.turns.max(1)) - self.cycle);
        }
        self.recent_tokens = self.uncached_demand(now) * self.window().unwrap_or(0.0) + f64::from(footprint.own_tokens);
        self.at = self.at.max(now);
        session
    }

    pub fn end_turn(&mut self, footprint: &Footprint, session: Session) {
        put_within(&mut self.by_anchor, MAX_SESSIONS, footprint.anchor, session);
        if let Some(id) = footprint.session {
            put_within(&mut self.by_id, MAX_SESSIONS, id, footprint.anchor);
        }
    }

    /// How many turns it has seen come back, counting no further than it keeps their pauses.
    pub fn experience(&self) -> usize {
        self.pauses.len()
    }

    pub fn habits(&self) -> Habits {
        let returns = self.returns.iter().rev().map(|(kind, returns)| (*kind, *returns)).collect();
        Habits {
            returns,
            pauses: self.pauses.clone(),
            cycle: self.cycle,
            recent_tokens: self.recent_tokens,
            overloaded_rate: self.overloaded_rate,
            capacity: self.capacity.clone(),
        }
    }

    /// Replaces what has been learned here.
    pub fn restore(&mut self, habits: Habits, now: Seconds) {
        self.pauses.clear();
        self.seen_pauses = 0;
        for (kind, returns) in habits.returns {
            self.returns.put(kind, returns);
        }
        habits.pauses.into_iter().for_each(|pause| self.saw_pause(pause));
        self.cycle = habits.cycle;
        self.recent_tokens = habits.recent_tokens;
        self.at = now;
        self.overloaded_rate = habits.overloaded_rate;
        self.capacity = habits.capacity;
    }

    fn saw_pause(&mut self, pause: Seconds) {
        match self.pauses.get_mut(self.seen_pauses % PAUSES_KEPT) {
            Some(oldest) => *oldest = pause,
            None => self.pauses.push(pause),
        }
        self.seen_pauses += 1;
        if self.seen_pauses.is_multiple_of(PAUSES_PER_ESTIMATE) {
            let mut pauses = self.pauses.clone();
            let rank = (USUAL_PAUSES * pauses.len() as f64) as usize;
            self.horizon = Some((HORIZON_MARGIN * *pauses.select_nth_unstable_by(rank, f64::total_cmp).1).max(0.001));
        }
    }
}

/// The table takes memory only as it fills.
fn put_within<T>(table: &mut LruCache<u64, T, RandomState>, most: NonZeroUsize, key: u64, value: T) {
    table.put(key, value);
    if table.len() > most.get() {
        table.pop_lru();
    }
}
