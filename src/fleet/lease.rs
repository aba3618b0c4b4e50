//! One request's share of a target's load. Dropping it gives the load back, so cancellation needs no cleanup.

use std::sync::Arc;

use super::claim::Claim;
use super::curve::Sample;
use super::event::FleetEvent;
use super::loads::Loads;
use super::state::Fleet;
use super::tenants::Charge;
use super::worker::Target;
use crate::clock::Seconds;
use crate::request::Request;

/// A stream tells the fleet that its target is alive this often.
const HEARTBEAT: Seconds = 0.5;
const TURNOVER_GAIN: f64 = 0.05;

pub struct Lease {
    pub claim: Claim,
    fleet: Arc<Fleet>,
    /// The pool's count of picks when it was opened.
    id: u64,
    /// Until a decode leg is answered, the slot of its prefill target.
    prefill_slot: Option<usize>,
    is_prefill: bool,
    sent: Seconds,
    /// The prefill that was ahead of it then.
    ahead: f64,
    /// `None` until the answer begins.
    last_heard: Option<Seconds>,
    /// What its tenant was charged when it was opened, and the tokens that are known to have been served.
    charged: Option<Charge>,
    served_prompt: Option<u64>,
    served_output: Option<u64>,
}

/// How much of the fleet's history a decision has taken into account. `None` accepts whatever has happened since.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub picks: Option<u64>,
    pub releases: Option<u64>,
}

/// What has happened to a claimed target since the decision.
pub enum Conflict {
    /// Another request has been given to it, or it has left the pool.
    Taken,
    /// Load has been given back, to which an earlier request may have the better right.
    Freed,
}

impl Fleet {
    pub fn seen(&self) -> Seen {
        let loads = self.loads.lock();
        Seen { picks: Some(loads.picks), releases: Some(loads.releases) }
    }

    /// Opens a lease for each leg, or for neither. Scripts run without a lock, and the check against `seen` is what
    /// keeps their decisions from piling up on one target.
    pub fn lease(
        self: &Arc<Self>,
        prefill: Option<Claim>,
        main: Claim,
        seen: Seen,
        now: Seconds,
    ) -> Result<(Option<Lease>, Lease), Conflict> {
        let loads = &mut *self.loads.lock();
        for claim in prefill.iter().chain([&main]) {
            let load = loads.of(&claim.target).ok_or(Conflict::Taken)?;
            if seen.releases.is_some_and(|releases| load.last_release > releases) {
                return Err(Conflict::Freed);
            }
            if seen.picks.is_some_and(|picks| load.last_pick > picks) {
                return Err(Conflict::Taken);
            }
        }
        loads.work_clock(now);
        let mut prefill = prefill.map(|claim| Lease::open(self, loads, claim, None, now));
        if let Some(lease) = &mut prefill {
            lease.is_prefill = true;
        }
        let main = Lease::open(self, loads, main, prefill.as_ref(), now);
        Ok((prefill, main))
    }

    /// Opens a lease for another gateway's request.
    pub fn mirror(self: &Arc<Self>, claim: Claim, sent: Seconds) -> Option<Lease> {
        let loads = &mut *self.loads.lock();
        loads.of(&claim.target)?.reported.disown(sent, claim.work.into());
        Some(Lease::open(self, loads, claim, None, sent))
    }
}

impl Lease {
    fn open(fleet: &Arc<Fleet>, loads: &mut Loads, claim: Claim, prefill: Option<&Self>, now: Seconds) -> Self {
        let prefill_slot = prefill.map(|lease| lease.claim.target.slot);
        if let Some(slot) = prefill_slot {
            loads.slots[slot].unfetched += 1;
        }
        let charged = claim.tenant.as_ref().and_then(|tenant| loads.tenants.open(tenant, claim.tokens, now));
        loads.picks += 1;
        let id = loads.picks;
        let work = f64::from(claim.work);
        let load = &mut loads.slots[claim.target.slot];
        let model = load.speed.model(&loads.speed);
        let ahead = if claim.work > 0 { load.backlog.push(id, work, now, model) } else { 0.0 };
        load.last_pick = id;
        load.inflight += 1;
        load.opened += 1;
        load.work += work;
        load.active_tokens += f64::from(claim.tokens);
        if claim.is_own {
            let to_prefill = prefill.map_or(work, |lease| lease.ahead + f64::from(lease.claim.work));
            load.watchdog.sent(claim.visible, to_prefill / loads.speed.proven_rate().unwrap_or(model.rate), now);
            load.totals.requests += 1;
            load.totals.prompt_tokens += u64::from(claim.tokens);
            load.totals.predicted_cached_tokens += u64::from(claim.cached.unwrap_or(0));
            fleet.emit(FleetEvent::Opened { lease: id, claim: &claim, sent: now });
        } else {
            load.mirrored += 1;
        }
        if let Some(footprint) = claim.footprint {
            loads.begin_turn(claim.target.slot, id, footprint, now);
        }
        Self {
            claim,
            fleet: fleet.clone(),
            id,
            prefill_slot,
            is_prefill: false,
            sent: now,
            ahead,
            last_heard: None,
            charged,
            served_prompt: None,
            served_output: None,
        }
    }

    pub fn target(&self) -> &Target {
        &self.claim.target
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn is_answered(&self) -> bool {
        self.last_heard.is_some()
    }

    /// The answer has begun, so prefill is over.
    pub fn first_token(&mut self, now: Seconds) {
        if self.is_answered() {
            return;
        }
        self.last_heard = Some(now);
        let Claim { target, work, visible, is_own, .. } = &self.claim;
        let latency = now - self.sent;
        let loads = &mut *self.fleet.loads.lock();
        loads.work_clock(now);
        loads.note_release(target.slot);
        loads.slowest.saw(latency, *visible, now);
        if let Some(slot) = self.prefill_slot.take() {
            loads.slots[slot].unfetched -= 1;
        }
        let targets = loads.slots.len();
        let load = &mut loads.slots[target.slot];
        if *is_own {
            load.watchdog.settled(*visible, now);
            load.watchdog.saw_answer(now);
            load.health.answered();
            self.fleet.emit(FleetEvent::Answered { lease: self.id });
        }
        let model = load.speed.model(&loads.speed);
        if *work > 0 && *visible {
            load.backlog.first_token(self.id, now, model);
            let tokens = self.ahead + f64::from(*work);
            // A prompt that was computed again says nothing of the work that we had reckoned with.
            if load.turns.get_mut(&self.id).is_none_or(|turn| turn.was_cached(latency, self.ahead, model)) {
                let sample = Sample { sent: self.sent, latency, work: *work as f32, tokens: tokens as f32 };
                load.speed.saw_first_token(sample, load.reported.reading.waiting > 0.0, &mut loads.speed, targets);
            }
        } else if *work > 0 {
            load.backlog.finish(self.id, now, model);
        }
        loads.speed.saw_prefill(f64::from(*work), latency, targets, now);
        self.fleet.signal_release();
    }

    /// More of the answer has come, so its target is alive. Cheap enough to call for each token.
    pub fn heartbeat(&mut self, now: Seconds) {
        if self.last_heard.is_some_and(|heard| now - heard > HEARTBEAT) {
            self.last_heard = Some(now);
            self.fleet.loads.lock().slots[self.claim.target.slot].watchdog.saw_answer(now);
        }
    }

    /// The target has answered with a client error, whoever is at fault.
    pub fn refused(self, now: Seconds) {
        let load = &mut self.fleet.loads.lock().slots[self.claim.target.slot];
        load.health.refused(now);
        load.watchdog.saw_life(now);
    }

    /// The answer is whole.
    pub fn complete(mut self, now: Seconds, output_tokens: u64) {
        self.first_token(now);
        self.served(None, Some(output_tokens));
        let loads = &mut *self.fleet.loads.lock();
        if !self.is_prefill {
            loads.tenants.saw_output(self.claim.tenant.as_deref(), output_tokens as f64);
        }
        let targets = loads.slots.len();
        let load = &mut loads.slots[self.claim.target.slot];
        if self.claim.is_own {
            load.health.completed();
            self.fleet.emit(FleetEvent::Completed { lease: self.id, output_tokens });
        }
        // Prefill and decode legs are not comparable, so only a pool's last legs are timed.
        if !self.is_prefill && (self.claim.work > 0 || output_tokens > 1) && load.pace.takes_next(load.inflight) {
            load.pace.saw_answer(now - self.sent, output_tokens, &mut loads.pace, targets);
        }
        if let Some(slots) = load.reported.slots.limit().filter(|_| !self.is_prefill) {
            // By Little's law, whether or not this request had to queue.
            let turnover = (now - self.sent) / slots.max(load.inflight.into());
            loads.turnover += TURNOVER_GAIN * (turnover - loads.turnover);
        }
        if let Some(turn) = load.turns.get_mut(&self.id) {
            turn.output_tokens = output_tokens;
        }
        loads.work_clock(now);
    }

    /// Notes the tokens that were really served, for its tenant's share.
    pub fn served(&mut self, prompt_tokens: Option<u64>, output_tokens: Option<u64>) {
        self.served_prompt = prompt_tokens.or(self.served_prompt);
        self.served_output = output_tokens.or(self.served_output);
    }

    /// The prompt counts even with no answer, or a tenant could take the engines' time for nothing by leaving.
    fn undercharged(&self) -> f64 {
        let Some(Charge { prompt, output }) = self.charged else { return 0.0 };
        let likely_output = if self.is_answered() { output } else { 0.0 };
        let known_or = |known: Option<u64>, likely: f64| known.map_or(likely, |tokens| tokens as f64);
        known_or(self.served_prompt, prompt) + known_or(self.served_output, likely_output) - prompt - output
    }

    /// The engine has said how much of the prompt it had cached.
    pub fn saw_usage(&mut self, prompt_tokens: u64, cached_tokens: u64) {
        self.served(Some(prompt_tokens), None);
        if self.claim.footprint.is_some()
            && let Some(turn) = self.fleet.loads.lock().slots[self.claim.target.slot].turns.get_mut(&self.id)
        {
            turn.saw_cached_share(cached_tokens as f64 / prompt_tokens.max(1) as f64);
            if self.claim.is_own {
                self.fleet.emit(FleetEvent::UsageReported { lease: self.id, prompt_tokens, cached_tokens });
            }
        }
    }

    /// Takes back what the index was told, for a prompt that the target refused or never got.
    pub fn retract(&self, request: &Request) {
        let Some(cached) = self.claim.cached else { return };
        let blocks = &request.prompt().blocks;
        let added = &blocks[blocks.partition_point(|block| block.end <= cached)..];
        self.fleet.emit(FleetEvent::Retracted { target: &self.claim.target, blocks: added });
        self.fleet.retract(&self.claim.target, added.iter().map(|block| block.hash));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let loads = &mut *self.fleet.loads.lock();
        loads.note_release(self.claim.target.slot);
        if let Some(slot) = self.prefill_slot {
            loads.slots[slot].unfetched -= 1;
        }
        if let Some(tenant) = &self.claim.tenant {
            loads.tenants.close(tenant, self.undercharged());
        }
        if let Some(turn) = loads.slots[self.claim.target.slot].turns.remove(&self.id) {
            loads.end_turn(self.claim.target.slot, &turn, self.is_answered());
        }
        let load = &mut loads.slots[self.claim.target.slot];
        load.inflight -= 1;
        load.active_tokens -= f64::from(self.claim.tokens);
        if !self.is_answered() {
            load.backlog.cancel(self.id);
        }
        if self.claim.is_own {
            if !self.is_answered() {
                load.watchdog.settled(self.claim.visible, loads.now);
            }
            self.fleet.emit(FleetEvent::Closed { lease: self.id });
        } else {
            load.mirrored -= 1;
        }
        self.fleet.signal_release();
    }
}
