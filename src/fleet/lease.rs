//! One request's share of a target's load. Dropping it gives the load back, so cancellation needs no cleanup.

use std::sync::Arc;

use super::backlog::Job;
use super::load::{Load, Loads};
use super::{Fleet, FleetEvent, Target};
use crate::clock::Seconds;
use crate::config;
use crate::request::Request;

/// What a request is about to ask of a target.
#[derive(Clone)]
pub struct Claim {
    pub target: Target,
    pub tokens: u32,
    /// The part of them that the index expects to be cached, if the script asked.
    pub cached: Option<u32>,
    /// The tokens that the target has to prefill.
    pub work: u32,
    /// Whether the end of prefill shows, as the answer's first bytes.
    pub visible: bool,
    pub tenant: Option<Arc<str>>,
    /// If not, it is a replica's: load like our own, which leaves our totals and health alone.
    pub is_own: bool,
}

pub struct Lease {
    pub claim: Claim,
    fleet: Arc<Fleet>,
    job: u64,
    /// Until a decode leg is answered, the slot of its prefill target.
    source: Option<usize>,
    sent: Seconds,
    last_heartbeat: Seconds,
    /// The prefill that the target had done when this was sent.
    done_before: f64,
    /// Once answered: how long that took, and the prefill done meanwhile.
    answered: Option<(Seconds, f64)>,
}

impl Lease {
    pub(super) fn open(
        fleet: &Arc<Fleet>,
        loads: &mut Loads,
        claim: Claim,
        source: Option<usize>,
        now: Seconds,
    ) -> Self {
        source.inspect(|slot| loads.slots[*slot].unfetched += 1);
        loads.picks += 1;
        if let Some(tenant) = &claim.tenant {
            *loads.by_tenant.entry(tenant.clone()).or_default() += 1;
        }
        let (job, rate) = (loads.picks, loads.rate(&loads.slots[claim.target.slot]));
        let load = &mut loads.slots[claim.target.slot];
        let done_before = load.prefill_done(now, rate);
        if claim.work > 0 {
            load.backlog.push(Job { id: job, tokens: claim.work.into(), visible: claim.visible }, now, rate);
        }
        load.last_pick = job;
        load.inflight += 1;
        load.opened += 1;
        load.active_tokens += f64::from(claim.tokens);
        load.totals.work += f64::from(claim.work);
        if claim.is_own {
            load.unanswered += 1;
            load.totals.requests += 1;
            load.totals.prompt_tokens += u64::from(claim.tokens);
            load.totals.predicted_cached_tokens += u64::from(claim.cached.unwrap_or(0));
            fleet.emit(FleetEvent::Opened(job, &claim, now));
        } else {
            load.mirrored += 1;
        }
        Self { claim, fleet: fleet.clone(), job, source, sent: now, last_heartbeat: now, done_before, answered: None }
    }

    pub fn target(&self) -> &Target {
        &self.claim.target
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn is_answered(&self) -> bool {
        self.answered.is_some()
    }

    /// The answer has begun, so prefill is over.
    pub fn first_token(&mut self, now: Seconds) {
        if self.is_answered() {
            return;
        }
        let loads = &mut *self.fleet.loads.lock();
        loads.work_clock(now);
        loads.note_release(self.claim.target.slot);
        self.source.take().inspect(|slot| loads.slots[*slot].unfetched -= 1);
        let rate = loads.rate(&loads.slots[self.claim.target.slot]);
        let load = &mut loads.slots[self.claim.target.slot];
        if self.claim.is_own {
            load.unanswered -= 1;
            load.health.answered();
            load.last_answer = Some(now);
            self.fleet.emit(FleetEvent::Answered(self.job));
        }
        if let Some((tokens, seconds)) = load.backlog.finish(self.job, now).filter(|_| self.claim.visible) {
            load.speed.saw_prefill(tokens, seconds);
            loads.speed.saw_prefill(tokens, seconds);
        }
        self.answered = Some((now - self.sent, load.prefill_done(now, rate) - self.done_before));
        self.fleet.signal_change();
    }

    /// More of the answer has come, so its target is alive. Cheap enough to call for each token.
    pub fn heartbeat(&mut self, now: Seconds) {
        if now - self.last_heartbeat > 0.5 {
            self.last_heartbeat = now;
            self.fleet.loads.lock().slots[self.claim.target.slot].last_answer = Some(now);
        }
    }

    /// The target has answered with a client error, whoever is at fault. One that refuses everything must not look idle.
    pub fn refused(self, _now: Seconds) {}

    /// The answer is whole.
    pub fn complete(mut self, now: Seconds, output_tokens: u64) {
        self.first_token(now);
        let loads = &mut *self.fleet.loads.lock();
        let load = &mut loads.slots[self.claim.target.slot];
        if self.claim.is_own {
            load.health.completed();
            self.fleet.emit(FleetEvent::Completed(self.job, output_tokens));
        }
        if let Some((seconds, prefill)) = self.answered.filter(|_| !self.claim.visible && self.claim.work > 0) {
            load.speed.saw_answer(prefill, output_tokens as f64, seconds);
            loads.speed.saw_answer(prefill, output_tokens as f64, seconds);
        }
    }

    /// Takes back what the index was told, for a prompt that the target refused or never got.
    pub fn retract(&self, request: &Request) {
        let Some(cached) = self.claim.cached else { return };
        let blocks = &request.prompt().blocks;
        let added = &blocks[blocks.partition_point(|block| block.end <= cached)..];
        self.fleet.emit(FleetEvent::Retracted(&self.claim.target, added));
        let mut index = self.fleet.index.lock();
        added.iter().for_each(|block| index.remove(self.claim.target.slot, block.hash));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let loads = &mut *self.fleet.loads.lock();
        loads.note_release(self.claim.target.slot);
        self.source.inspect(|slot| loads.slots[*slot].unfetched -= 1);
        let rate = loads.rate(&loads.slots[self.claim.target.slot]);
        let load = &mut loads.slots[self.claim.target.slot];
        if self.claim.is_own {
            load.unanswered -= u32::from(!self.is_answered());
            self.fleet.emit(FleetEvent::Closed(self.job));
        } else {
            load.mirrored -= 1;
        }
        if !self.is_answered() {
            load.backlog.cancel(self.job, loads.now, rate);
        }
        load.inflight -= 1;
        load.active_tokens -= f64::from(self.claim.tokens);
        if let Some(count) = self.claim.tenant.as_ref().and_then(|tenant| loads.by_tenant.get_mut(tenant)) {
            *count -= 1;
        }
        self.fleet.signal_change();
    }
}

impl Load {
    fn prefill_done(&self, now: Seconds, rate: f64) -> f64 {
        self.totals.work - self.backlog.remaining(now, rate)
    }
}

impl Fleet {
    /// Counts the cache hits that a target's engine has reported for one prompt.
    pub fn count_hits(&self, target: &Target, tokens: u64, cached: u64) {
        if let Some(load) = self.loads.lock().of(target) {
            load.totals.reported_tokens += tokens;
            load.totals.reported_cached_tokens += cached.min(tokens);
        }
    }

    /// Counts a failure against a target, and says whether that ejects it.
    pub fn record_failure(&self, target: &Target, now: Seconds, rules: &config::Health) -> bool {
        let mut loads = self.loads.lock();
        let Some(load) = loads.of(target) else { return false };
        let ejected = load.health.failed(now, rules);
        load.totals.failures += 1;
        load.totals.ejections += u64::from(ejected);
        ejected
    }
}
