//! One decision: ask the script about each leg, then take both leases or neither.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::decision::{Decision, Hold, HoldCause, Placement};
use super::eligible::{Candidates, Fit, Shortage};
use super::pool::Pool;
use crate::clock::Seconds;
use crate::config::{OnError, Role};
use crate::engine::plan;
use crate::error::{Diagnostic, Refusal};
use crate::fleet::{Claim, Conflict, Seen};
use crate::policy::{Conditions, Doubt, Effects, PickContext, Policy, RoutingRequest, Verdict};
use crate::request::Kind;
use crate::request::route::PASSTHROUGH;
use crate::throttle::throttled;

/// A decision is made again this often if other threads keep taking its target first.
const MAX_REDOS: usize = 16;

/// One leg as it was put to the script.
pub(super) struct PickResult {
    pub context: Arc<PickContext>,
    pub verdict: Verdict,
    pub effects: Effects,
    /// If the script failed, the verdict is the fallback's.
    pub error: Option<Diagnostic>,
}

/// The script's answers for a request, up to the first leg that got no target.
pub(super) struct Picks {
    pub prefill: Option<PickResult>,
    pub last: PickResult,
}

/// The chosen target has come free during the pass, and an earlier request has the better right to it.
pub(super) struct Deferred;

/// What tells that a target has come free since the earlier requests of a pass were asked.
#[derive(Clone, Copy, Default)]
pub(super) struct Precedence<'a> {
    /// The fleet's count of releases when the pass began.
    pub releases: Option<u64>,
    /// By slot, the prefill of those that were held before the pass last paused. Time alone may have freed their targets.
    pub held_earlier: &'a [f64],
}

impl Pool {
    pub fn decide(&self, routing: &RoutingRequest, conditions: &Conditions, now: Seconds) -> Decision {
        self.decide_since(Precedence::default(), routing, conditions, now).unwrap_or(Decision::Hold(Hold::FIRST))
    }

    pub(super) fn decide_since(
        &self,
        Precedence { releases, held_earlier }: Precedence,
        routing: &RoutingRequest,
        conditions: &Conditions,
        now: Seconds,
    ) -> Result<Decision, Deferred> {
        let fleet = &self.state.fleet;
        for redo in 0..=MAX_REDOS {
            let seen = Seen { picks: fleet.seen().picks.filter(|_| redo < MAX_REDOS), releases };
            let picks = match self.consult(routing, conditions, now) {
                Ok(picks) => picks,
                Err(Shortage::NoWorkerYet) => break,
                Err(Shortage::Refused(refusal)) => return Ok(Decision::Refuse(refusal)),
            };
            for error in picks.iter().filter_map(|picked| picked.error.as_ref()) {
                self.note_failure(error);
            }
            if let Some((tenant, share)) = routing.request.tenant.as_ref().zip(picks.last.effects.share) {
                fleet.tenants(|tenants| tenants.set_share(tenant, share));
            }
            let position = match picks.last.verdict {
                Verdict::Go(position) => position,
                Verdict::Hold(order) => return Ok(Decision::Hold(picks.hold(order))),
                Verdict::Reject(refusal) => return Ok(Decision::Refuse(refusal)),
                Verdict::NoTarget | Verdict::Skip => {
                    let message = "No worker that the routing policy allows for this request is up.";
                    return Ok(Decision::Refuse(Refusal::unavailable("no_worker", message)));
                }
            };
            if self.waits_for_share(&picks.last.context, position) {
                return Ok(Decision::Hold(Hold { cause: HoldCause::Share, ..picks.hold(f64::MIN) }));
            }
            if let Some(wait) = self.wait_for_turn(&picks, now - routing.arrived) {
                return Ok(Decision::Hold(Hold {
                    ends_in: Some(wait),
                    cause: HoldCause::Replicas,
                    ..picks.hold(f64::MIN)
                }));
            }
            let prefill = picks.prefill.as_ref().and_then(|picked| Some(picked.claim(picked.position()?, false)));
            let main = picks.last.claim(position, prefill.is_some());
            let slot = prefill.as_ref().unwrap_or(&main).target.slot;
            if held_earlier.get(slot).is_some_and(|tokens| *tokens > 0.0) {
                return Err(Deferred);
            }
            match fleet.lease(prefill, main, seen, now) {
                Ok((prefill, main)) => {
                    picks.iter().for_each(PickResult::commit);
                    return Ok(Decision::Go(Placement { prefill, main }));
                }
                Err(Conflict::Freed) => return Err(Deferred),
                Err(Conflict::Taken) => {}
            }
        }
        // A worker may yet come up, or this version of the pool is out of date. The queue has the new one.
        Ok(Decision::Hold(Hold::FIRST))
    }

    /// Asks about each leg until one gives no target, and changes nothing.
    pub(super) fn consult(
        &self,
        routing: &RoutingRequest,
        conditions: &Conditions,
        now: Seconds,
    ) -> Result<Picks, Shortage> {
        let picks = self.ask_each_leg(self.candidates(routing, Fit::Estimated, now)?, routing, conditions, now);
        let PickResult { verdict, effects, .. } = &picks.last;
        match verdict {
            // An estimate of the prompt's length alone never refuses a request.
            Verdict::NoTarget if self.contexts_differ => {
                Ok(self.ask_each_leg(self.candidates(routing, Fit::Any, now)?, routing, conditions, now))
            }
            // An estimate of a target's queue alone never holds one.
            Verdict::Hold(_)
                if effects.read_estimate
                    && !self.policy.for_side(routing.side).reads_excess
                    && conditions.doubt.is_none() =>
            {
                let awaited = effects.best_target().map(|position| Doubt::Slot(self.targets[position as usize].slot));
                self.consult(routing, &Conditions { doubt: awaited.or(Some(Doubt::All)), ..conditions.clone() }, now)
            }
            _ => Ok(picks),
        }
    }

    fn ask_each_leg(&self, legs: Candidates, routing: &RoutingRequest, conditions: &Conditions, now: Seconds) -> Picks {
        let context = |leg, eligible, prefill: Option<&PickResult>| {
            Arc::new(PickContext {
                routing: routing.clone(),
                leg,
                now,
                fleet: self.state.fleet.clone(),
                targets: self.targets.clone(),
                eligible,
                decoders: (legs.main_role == Role::Decode).then(|| legs.main.clone()),
                prefill: prefill.and_then(|picked| Some((picked.context.clone(), picked.position()?))),
                conditions: conditions.clone(),
                follows_sessions: self.policy.for_side(routing.side).follows_sessions,
                matched: Default::default(),
                effects: Default::default(),
            })
        };
        match legs.prefill.clone().map(|eligible| self.ask(context(Role::Prefill, eligible, None))) {
            Some(last) if !matches!(last.verdict, Verdict::Go(_) | Verdict::Skip) => Picks { prefill: None, last },
            prefill => Picks { last: self.ask(context(legs.main_role, legs.main.clone(), prefill.as_ref())), prefill },
        }
    }

    fn ask(&self, context: Arc<PickContext>) -> PickResult {
        let route = context.request().route;
        let is_free = route.kind == Kind::Utility && *route != PASSTHROUGH;
        let policy = self.policy.for_side(context.routing.side);
        let (verdict, effects) = policy.ask(&context);
        let verdict = verdict.and_then(|verdict| match verdict {
            Verdict::Skip if !self.disaggregated.is_some_and(plan::decodes_alone) => {
                Err(Diagnostic::new(&policy.name, "`skip` needs vLLM; SGLang cannot decode without prefill"))
            }
            // These cost the engine nothing, and a cancellation is what would free it.
            Verdict::Hold(_) if is_free => Ok(effects.best_target().map_or(verdict, Verdict::Go)),
            verdict => Ok(verdict),
        });
        let fallback = || match self.on_error {
            OnError::LeastLoaded => Policy::fallback(&context),
            OnError::Reject => Verdict::Reject(Refusal::unavailable("policy_failed", "The routing policy failed.")),
        };
        match verdict {
            Ok(verdict) => PickResult { context, verdict, effects, error: None },
            Err(error) => PickResult { verdict: fallback(), context, effects, error: Some(error) },
        }
    }

    /// An engine serves its own queue first come, first served, whatever the shares. So while tenants compete for a full
    /// target, or batch traffic is about, that queue is kept short and the rest wait in ours. This is for the policies
    /// that hold on evidence anyway.
    pub(super) fn waits_for_share(&self, context: &PickContext, position: u32) -> bool {
        let request = context.request();
        let has_batch = request.is_batch || context.conditions.has_batch_waiting;
        let may_wait = self.policy.for_side(context.routing.side).reads_excess
            && context.leg == Role::Regular
            && context.routing.attempt == 1
            && request.route.kind != Kind::Utility;
        let fleet = &self.state.fleet;
        may_wait
            && (has_batch
                || request.tenant.as_deref().is_some_and(|tenant| fleet.tenants(|tenants| tenants.has_rivals(tenant))))
            && fleet.read(self.targets[position as usize].slot, context.now, |facts| facts.is_full())
    }

    /// Replicas that decide at one instant would all find the same target best. So one that is not first for that
    /// target gives the others a moment to tell of their choices. A choice by chance, hash or rotation needs none.
    fn wait_for_turn(&self, picks: &Picks, waited: Seconds) -> Option<Seconds> {
        let first = picks.iter().next().filter(|_| self.has_replicas)?;
        let position = first.position().filter(|position| first.effects.best_target() == Some(*position))?;
        let wait = self.state.fleet.turn_wait(&self.targets[position as usize]) - waited;
        (wait > 0.0 && first.context.request().route.kind != Kind::Utility).then_some(wait)
    }

    fn note_failure(&self, error: &Diagnostic) {
        throttled!(error, "pool {}: {error}", self.name);
        self.state.script_errors.record(error);
    }
}

impl Picks {
    pub fn iter(&self) -> impl Iterator<Item = &PickResult> {
        self.prefill.iter().chain([&self.last])
    }

    fn hold(&self, order: f64) -> Hold {
        let Self { prefill, last } = self;
        let request = last.context.request();
        let traits = (prefill.as_ref().map(|picked| picked.effects.traits), last.effects.traits);
        let read = (traits, last.context.leg as u8, last.context.routing.side);
        let looks =
            (read, request.route.path, request.rank, &request.model, request.is_batch, last.effects.class.to_bits());
        Hold {
            order,
            class: last.effects.class,
            flow_key: foldhash::fast::FixedState::default().hash_one(looks),
            tentative_claim: last.effects.best_target().map(|position| last.claim(position, prefill.is_some())),
            ends_in: None,
            cause: last.hold_cause(),
            is_timed: self.iter().any(|picked| picked.effects.read_clock),
        }
    }
}

impl PickResult {
    pub fn position(&self) -> Option<u32> {
        if let Verdict::Go(position) = self.verdict { Some(position) } else { None }
    }

    pub fn hold_cause(&self) -> HoldCause {
        if self.effects.lacks_room { HoldCause::Room } else { HoldCause::Policy }
    }

    /// `is_prefilled` says that another leg computes the prompt.
    fn claim(&self, position: u32, is_prefilled: bool) -> Claim {
        let context = &self.context;
        let request = context.request();
        let target = context.targets[position as usize].clone();
        let tokens = request.rough_tokens();
        let runs_model = request.route.kind != Kind::Utility;
        let footprint = if context.follows_sessions && context.leg != Role::Decode {
            context.session().map(|it| it.footprint)
        } else {
            None
        };
        let cached = context.matched.get().filter(|_| runs_model).map(|(found, _)| found.cached_tokens(target.slot));
        Claim {
            work: if runs_model && !is_prefilled { tokens.saturating_sub(cached.unwrap_or(0)) } else { 0 },
            visible: request.stream || context.leg == Role::Prefill || request.route.kind == Kind::Pooling,
            tenant: request.tenant.clone().filter(|_| context.leg != Role::Prefill),
            is_own: true,
            footprint,
            target,
            tokens,
            cached,
        }
    }

    /// Records where the prompt and the session went, if the script cares.
    fn commit(&self) {
        let Some(position) = self.position() else { return };
        let context = &self.context;
        let target = &context.targets[position as usize];
        if context.matched.get().is_some() && context.request().route.kind != Kind::Utility {
            context.fleet.place(target, context.request().prompt());
        }
        for key in [self.effects.session, self.effects.opening].into_iter().flatten() {
            context.fleet.bind(key, target);
        }
    }
}
