//! What the rest of the gateway asks of a fleet's loads, and tells them.

use std::sync::Arc;

use super::health::{Ejection, OutlierState};
use super::liveness::Liveness;
use super::load::{Facts, Totals};
use super::reported::{Mark, Reading, Reported};
use super::state::Fleet;
use super::tenants::Tenants;
use super::worker::Target;
use crate::clock::Seconds;
use crate::config;

/// One target's load at one instant.
pub struct TargetLoad {
    /// Requests from this gateway.
    pub own: u32,
    /// Requests from its replicas.
    pub mirrored: u32,
    /// Requests from anyone else, or `None` until the worker has been asked.
    pub outside: Option<f64>,
    /// Decode legs that may still fetch their cache from it.
    pub unfetched: u32,
    /// All the prefill that it has yet to do.
    pub queued_tokens: f64,
    pub kv_usage: f64,
    /// The contexts of its sessions, running or expected back, as a share of what its cache holds.
    pub live_share: f64,
    pub prefill_rate: f64,
    pub outlier_state: OutlierState,
    pub ejection: Option<Ejection>,
    pub totals: Totals,
}

/// How to choose among targets whose scores are equal.
#[derive(Clone, Copy, PartialEq)]
pub enum Tiebreak {
    /// The one that was chosen longest ago, so that ties spread evenly.
    Rotate,
    /// The same, among those for which this gateway has the earliest turn among its replicas.
    OwnTurnFirst,
}

/// Reading.
impl Fleet {
    pub fn load(&self, target: &Target, now: Seconds) -> TargetLoad {
        let loads = self.loads.lock();
        let facts = loads.facts(target.slot, now);
        let load = facts.load;
        TargetLoad {
            own: load.inflight - load.mirrored,
            mirrored: load.mirrored,
            outside: load.reported.at.map(|_| load.reported.outside_requests),
            unfetched: load.unfetched,
            queued_tokens: facts.queued_tokens(),
            kv_usage: facts.reading().kv_usage,
            live_share: facts.live_tokens() / (load.kv_tokens * loads.sessions.capacity.limit().unwrap_or(1.0)),
            prefill_rate: facts.prefill_rate(),
            outlier_state: facts.outlier_state(),
            ejection: load.health.ejection(now),
            totals: load.totals,
        }
    }

    pub fn read<T>(&self, slot: usize, now: Seconds, read: impl FnOnce(Facts) -> T) -> T {
        read(self.loads.lock().facts(slot, now))
    }

    /// One figure for each target.
    pub fn column(&self, targets: &[Target], now: Seconds, read: impl Fn(Facts) -> f64) -> Arc<[f64]> {
        let loads = self.loads.lock();
        targets.iter().map(|target| read(loads.facts(target.slot, now))).collect()
    }

    /// The positions of those candidates that are in the best state, if that is no worse than `worst`.
    pub fn healthiest<'a>(
        &self,
        candidates: impl Iterator<Item = (u32, &'a Target)>,
        mut worst: OutlierState,
        now: Seconds,
    ) -> Vec<u32> {
        let mut positions = Vec::with_capacity(candidates.size_hint().1.unwrap_or(0));
        let loads = self.loads.lock();
        for (position, target) in candidates {
            let state = loads.slots[target.slot].outlier_state(now);
            if state < worst {
                worst = state;
                positions.clear();
            }
            if state == worst {
                positions.push(position);
            }
        }
        positions
    }

    /// The position with the lowest score. A score that is not a number is the worst.
    pub fn lowest(
        &self,
        targets: &[Target],
        positions: &[u32],
        score: impl Fn(usize) -> f64,
        tiebreak: Tiebreak,
    ) -> Option<u32> {
        let loads = self.loads.lock();
        let mut lowest = (f64::INFINITY, u32::MAX, u64::MAX);
        let mut chosen = None;
        for &position in positions {
            let score = score(position as usize).min(f64::INFINITY);
            if score <= lowest.0 {
                let load = &loads.slots[targets[position as usize].slot];
                let key = (score, if tiebreak == Tiebreak::OwnTurnFirst { load.turn } else { 0 }, load.last_pick);
                if key < lowest {
                    lowest = key;
                    chosen = Some(position);
                }
            }
        }
        chosen
    }

    /// The time on a clock that counts the tokens which a typical target could prefill.
    pub fn work_clock(&self, now: Seconds) -> f64 {
        self.loads.lock().work_clock(now)
    }

    /// That time, and the one at which the latest request arrived.
    pub fn work_clock_and_last_arrival(&self, now: Seconds) -> (f64, Option<f64>) {
        let mut loads = self.loads.lock();
        (loads.work_clock(now), loads.last_arrival)
    }

    /// Prompt tokens a second for a typical target.
    pub fn typical_rate(&self) -> f64 {
        self.loads.lock().speed.model().rate
    }

    /// Reads or changes the tenants' accounts.
    pub fn tenants<T>(&self, visit: impl FnOnce(&mut Tenants) -> T) -> T {
        visit(&mut self.loads.lock().tenants)
    }

    pub fn tenant_inflight(&self, tenant: &str) -> u32 {
        self.loads.lock().tenants.inflight(tenant)
    }

    /// How long to wait before taking a target, so that the replicas with an earlier turn for it are heard first.
    pub fn turn_wait(&self, target: &Target) -> Seconds {
        let loads = self.loads.lock();
        loads.replica_lag * f64::from(loads.slots[target.slot].turn)
    }

    /// When the target last gave this gateway a token or an answer.
    pub fn last_answer(&self, target: &Target) -> Option<Seconds> {
        self.loads.lock().of(target)?.watchdog.last_answer
    }

    /// For a request that was sent at `sent` and has had no answer. To be asked about once a second.
    pub fn liveness(&self, target: &Target, sent: Seconds, now: Seconds) -> Liveness {
        let mut loads = self.loads.lock();
        loads.work_clock(now);
        loads.look_for_stall(target, now);
        loads.of(target).map_or(Liveness::Alive, |load| load.watchdog.liveness(sent))
    }

    /// To be taken just before the engine is asked for its load.
    pub fn mark(&self, target: &Target) -> Mark {
        self.loads.lock().slots[target.slot].mark()
    }
}

/// Telling.
impl Fleet {
    pub fn note_arrival(&self, work_clock: f64) {
        self.loads.lock().last_arrival = Some(work_clock);
    }

    /// Takes in the engine's figures. With none, all that it has reported lapses.
    pub fn reconcile(&self, target: &Target, before: Mark, reading: Option<Reading>, now: Seconds) {
        self.index.lock().tidy();
        let loads = &mut *self.loads.lock();
        loads.work_clock(now);
        let Some(load) = Some(&mut loads.slots[target.slot]).filter(|load| load.id == target.id) else { return };
        if let Some(reading) = reading {
            if reading.progress.is_some() && reading.progress != load.reported.reading.progress {
                load.watchdog.saw_life(now);
            }
            if reading.waiting == 0.0 {
                load.backlog.nothing_waited(before.last_pick, now, load.speed.model(&loads.speed));
            }
            load.reported = load.reported.next(reading, before, load.mark(), now);
        } else {
            load.reported = Reported::none(now);
        }
        load.intake.update(&load.reported, loads.tenants.usual_output());
        loads.expire(target.slot, now);
        loads.look_for_stall(target, now);
        self.signal_release();
    }

    /// The target's worker is out of reach, so the requests that were sent to it before `now` will get no answer.
    pub fn declare_dead(&self, target: &Target, now: Seconds) {
        if let Some(load) = self.loads.lock().of(target) {
            load.watchdog.declare_dead(now);
        }
    }

    /// Gives the target no work before `until`, unless there is no other. It is not counted as a failure.
    pub fn rest(&self, target: &Target, until: Seconds) {
        if let Some(load) = self.loads.lock().of(target) {
            load.health.rest(until);
        }
    }

    /// Counts a failure against a target. True if that ejects it.
    pub fn record_failure(&self, target: &Target, now: Seconds, rules: &config::Health, detail: &str) -> bool {
        let mut loads = self.loads.lock();
        let Some(load) = loads.of(target) else { return false };
        let is_ejected = load.health.failed(now, rules, detail).is_some();
        load.totals.failures += 1;
        load.totals.ejections += u64::from(is_ejected);
        is_ejected
    }

    /// Counts the cache hits that a target's engine has reported for one prompt.
    pub fn count_hits(&self, target: &Target, tokens: u64, cached: u64) {
        if let Some(load) = self.loads.lock().of(target) {
            load.totals.reported_tokens += tokens;
            load.totals.reported_cached_tokens += cached.min(tokens);
        }
    }

    /// Sets this gateway's place among its replicas for each target.
    pub fn set_turns<'a>(&self, turns: impl Iterator<Item = (&'a Target, u32)>) {
        let mut loads = self.loads.lock();
        for (target, turn) in turns {
            loads.slots[target.slot].turn = turn;
        }
    }

    pub fn set_replica_lag(&self, lag: Seconds) {
        self.loads.lock().replica_lag = lag;
    }
}
