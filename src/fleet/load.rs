//! All that is known of one target, and the figures that are read from it.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::health::{Health, OutlierState};
use super::intake::Intake;
use super::liveness::Watchdog;
use super::pace::{Pace, PoolPace};
use super::reported::{Mark, Reading, Reported};
use super::residents::Residents;
use super::speed::{Model, PoolSpeed, Speed};
use super::turn::Turn;
use crate::clock::Seconds;

/// A request that a full engine keeps waiting counts as at least this much prefill, however short its prompt.
const LEAST_WAITING_TOKENS: f64 = 512.0;

/// From this use of its KV cache, a target's speed falls toward this share.
const NEARLY_FULL: f64 = 0.8;
const FULL_SPEED: f64 = 0.1;

#[derive(Default)]
pub struct Load {
    pub id: u64,
    pub epoch: u32,
    /// Requests from this gateway and its replicas.
    pub inflight: u32,
    /// Their prompts' tokens.
    pub active_tokens: f64,
    /// Those of them that are the replicas'.
    pub mirrored: u32,
    /// This gateway's place among its replicas for it, by which those that decide at one instant keep apart.
    pub turn: u32,
    /// Decode legs that have had no byte yet, and so may still fetch their cache from it.
    pub unfetched: u32,
    /// Requests, and their prefill, since the start.
    pub opened: u64,
    pub work: f64,
    /// The pool's count of picks when it was last chosen.
    pub last_pick: u64,
    /// The pool's count of releases when it last had load given back.
    pub last_release: u64,
    pub backlog: Backlog,
    pub reported: Reported,
    pub intake: Intake,
    pub speed: Speed,
    pub pace: Pace,
    /// What its engine reports that its cache holds.
    pub kv_tokens: f64,
    pub residents: Residents,
    /// The sessions' turns that it is running, by lease.
    pub turns: HashMap<u64, Turn>,
    pub health: Health,
    pub watchdog: Watchdog,
    pub totals: Totals,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub failures: u64,
    pub ejections: u64,
    /// By our estimate.
    pub prompt_tokens: u64,
    /// Those of them that the prefix index expected to be cached.
    pub predicted_cached_tokens: u64,
    /// By the engine's count, in the answers that say how many were cached.
    pub reported_tokens: u64,
    pub reported_cached_tokens: u64,
}

impl Load {
    pub fn outlier_state(&self, now: Seconds) -> OutlierState {
        self.health.outlier_state(now, self.watchdog.unanswered())
    }

    pub fn mark(&self) -> Mark {
        let Self { inflight, last_pick, opened, work, .. } = *self;
        Mark { inflight, backlog: self.backlog.total(), last_pick, opened, work }
    }
}

/// One target's figures at one instant.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub(super) load: &'a Load,
    pub(super) pool: &'a PoolSpeed,
    pub(super) pool_pace: &'a PoolPace,
    pub(super) slot: usize,
    pub(super) turnover: Seconds,
    pub(super) now: Seconds,
}

impl Facts<'_> {
    pub fn slot(self) -> usize {
        self.slot
    }

    /// Requests from anyone.
    pub fn requests(self) -> f64 {
        f64::from(self.load.inflight) + self.load.reported.outside_requests + self.load.health.penalty(self.now)
    }

    pub fn active_tokens(self) -> f64 {
        self.load.active_tokens + self.load.health.penalty(self.now) * self.load.mark().usual_work()
    }

    /// The prefill that a request sent now should find ahead of it.
    pub fn queued_tokens(self) -> f64 {
        let model = self.model();
        let reported = self.load.reported.left_of(self.load.reported.waiting_tokens, self.now, model.rate);
        let own = self.load.backlog.level(self.now, model).max(self.surplus_tokens()).max(reported);
        own.max(self.wait_for_slot() * self.pool.model().rate) + self.outside_backlog(model)
    }

    /// The part of that which is shown to be more than the engine needs, so that holding a request back costs it nothing.
    pub fn excess_tokens(self) -> f64 {
        let model = self.model();
        self.load.backlog.excess(self.now, model).max(self.surplus_tokens()) + self.outside_backlog(model)
    }

    /// Whether its engine can run no more, and has enough waiting to fill each place that comes free.
    pub fn is_full(self) -> bool {
        self.load.intake.is_reached(self.load.inflight)
    }

    pub fn outside_tokens(self) -> f64 {
        self.load.reported.outside_tokens
    }

    pub fn reading(self) -> Reading {
        self.load.reported.reading
    }

    pub fn prefill_rate(self) -> f64 {
        self.model().rate
    }

    /// A target also counts as slow if its KV cache is nearly full of something other than the prompts that we count.
    pub fn speed(self) -> f64 {
        let room =
            (1.0 - self.reading().kv_usage + self.load.active_tokens / self.load.kv_tokens) / (1.0 - NEARLY_FULL);
        self.load.pace.relative_speed(self.pool_pace) * room.clamp(FULL_SPEED, 1.0)
    }

    pub fn decode_rate(self) -> f64 {
        self.load.pace.decode_rate()
    }

    pub fn live_tokens(self) -> f64 {
        self.load.residents.live_tokens()
    }

    pub fn turn(self) -> u32 {
        self.load.turn
    }

    /// Changes whenever it is given a request.
    pub fn last_pick(self) -> u64 {
        self.load.last_pick
    }

    /// Changes whenever it is given a request or gives load back.
    pub fn version(self) -> u64 {
        self.load.last_pick + self.load.last_release
    }

    /// From 0 to 1: how nearly always prefill is waiting there. Without first tokens, only its engine can tell.
    pub fn saturation(self) -> f64 {
        match self.model().delay {
            _ if self.load.reported.window.is_some() => 1.0,
            Some(_) => self.load.backlog.saturation(),
            None => 0.0,
        }
    }

    pub fn outlier_state(self) -> OutlierState {
        self.load.outlier_state(self.now)
    }

    fn model(self) -> Model {
        self.load.speed.model(self.pool)
    }

    fn outside_backlog(self, model: Model) -> f64 {
        self.load.reported.left_of(self.load.reported.outside_tokens, self.now, model.rate)
    }

    /// How long a new request would wait for a running one to end, in an engine that runs only so many.
    fn wait_for_slot(self) -> Seconds {
        let Some(slots) = self.load.reported.slots.limit() else { return 0.0 };
        (f64::from(self.load.inflight) + 1.0 - self.load.reported.unseen - slots).max(0.0) * self.turnover
    }

    /// The prefill of the requests that a full engine has beyond its window.
    fn surplus_tokens(self) -> f64 {
        let Some(window) = self.load.reported.window else { return 0.0 };
        (f64::from(self.load.inflight) + 1.0 - window).max(0.0)
            * self.load.mark().usual_work().max(LEAST_WAITING_TOKENS)
    }
}
