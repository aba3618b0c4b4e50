//! One decision: ask the script about each leg, then take both leases or neither.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Pool;
use super::eligible::Shortage;
use crate::clock::Seconds;
use crate::config::{OnError, Role};
use crate::engine::plan;
use crate::error::{Diagnostic, Refusal};
use crate::fleet::{Claim, FleetEvent, Lease};
use crate::policy::{Effects, PickContext, Policy, RoutingRequest, Verdict};
use crate::request::Kind;
use crate::request::route::PASSTHROUGH;
use crate::throttle::throttled;

/// A decision is made again this often if other threads keep taking its target first.
const MAX_REDOS: usize = 16;

pub struct Placement {
    pub prefill: Option<Lease>,
    /// The leg whose answer the client gets.
    pub main: Lease,
}

pub enum Decision {
    Go(Placement),
    Hold(Hold),
    Refuse(Refusal),
}

pub struct Hold {
    pub order: f64,
    /// Equal for requests that look alike to the script in all but their prompts.
    pub flow_key: u64,
    /// What it would ask of the target that it is waiting for.
    pub tentative_claim: Option<Claim>,
}

impl Hold {
    /// For a request that waits on the gateway rather than on a target.
    const FIRST: Self = Self { order: f64::MIN, flow_key: 0, tentative_claim: None };

    fn of(order: f64, prefill: Option<&PickResult>, last: &PickResult) -> Self {
        let (context, request) = (&last.context, last.context.request());
        let traits = |picked: &PickResult| picked.context.effects.traits.load(Ordering::Relaxed);
        let read = (prefill.map(traits), traits(last), context.leg as u8);
        let looks = (read, request.route.path, request.rank, &request.model, &request.tenant);
        let tentative_claim = context.effects.best_target().map(|position| last.claim_on(position, prefill.is_some()));
        Self { order, flow_key: foldhash::fast::FixedState::default().hash_one(looks), tentative_claim }
    }
}

/// One leg as it was put to the script.
pub(super) struct PickResult {
    pub context: Arc<PickContext>,
    pub verdict: Verdict,
    /// If the script failed, the verdict is the fallback's.
    pub error: Option<Diagnostic>,
}

impl Pool {
    pub fn decide(&self, routing: &RoutingRequest, now: Seconds) -> Decision {
        self.decide_unless_freed(routing, now, u64::MAX).expect("no release is later")
    }

    /// `None` if its target has had load given back since the count of releases was `since`.
    pub(super) fn decide_unless_freed(&self, routing: &RoutingRequest, now: Seconds, since: u64) -> Option<Decision> {
        let fleet = &self.state.fleet;
        for redo in 0..=MAX_REDOS {
            let picks = if redo < MAX_REDOS { fleet.loads.lock().picks } else { u64::MAX };
            let (prefill, last) = match self.consult(routing, now) {
                Ok(picked) => picked,
                Err(Shortage::Probing) => return Some(Decision::Hold(Hold::FIRST)),
                Err(Shortage::Refused(refusal)) => return Some(Decision::Refuse(refusal)),
            };
            let picked = || prefill.iter().chain([&last]);
            picked().filter_map(|picked| picked.error.as_ref()).for_each(|error| self.note_failure(error));
            match last.verdict {
                Verdict::Go(_) | Verdict::Skip => {}
                Verdict::Hold(order) => return Some(Decision::Hold(Hold::of(order, prefill.as_ref(), &last))),
                Verdict::Reject(refusal) => return Some(Decision::Refuse(refusal)),
                Verdict::NoTarget => {
                    let message = "No worker that the routing policy allows for this request is up.";
                    return Some(Decision::Refuse(Refusal::unavailable("no_worker", message)));
                }
            }
            let prefill_claim = prefill.as_ref().and_then(|picked| picked.claim(false));
            let main_claim = last.claim(prefill_claim.is_some());
            let is_freed = |claim: &Claim| fleet.loads.lock().slots[claim.target.slot].last_release > since;
            if since < u64::MAX && prefill_claim.iter().chain(&main_claim).any(is_freed) {
                return None;
            }
            if let Some([prefill, Some(main)]) = fleet.lease([prefill_claim, main_claim], picks, now) {
                picked().for_each(PickResult::remember);
                return Some(Decision::Go(Placement { prefill, main }));
            }
        }
        // Its target's slot has gone to another, so this version of the pool is out of date. The queue has the new one.
        Some(Decision::Hold(Hold::FIRST))
    }

    /// Asks about each leg until one gives no target, and changes nothing. Gives the last leg and any before it.
    pub(super) fn consult(
        &self,
        routing: &RoutingRequest,
        now: Seconds,
    ) -> Result<(Option<PickResult>, PickResult), Shortage> {
        let legs = self.legs(routing, now)?;
        let context = |leg, eligible| {
            let (fleet, targets) = (self.state.fleet.clone(), self.targets.clone());
            let decoders = (legs.main_role == Role::Decode).then(|| legs.main.clone());
            Arc::new(PickContext {
                routing: routing.clone(),
                leg,
                now,
                fleet,
                targets,
                eligible,
                decoders,
                effects: Effects::default(),
            })
        };
        let prefill = match legs.prefill.clone().map(|eligible| self.ask(context(Role::Prefill, eligible), None)) {
            Some(picked) if !matches!(picked.verdict, Verdict::Go(_) | Verdict::Skip) => return Ok((None, picked)),
            prefill => prefill,
        };
        let main = self.ask(context(legs.main_role, legs.main.clone()), prefill.as_ref());
        Ok((prefill, main))
    }

    fn ask(&self, context: Arc<PickContext>, prefill: Option<&PickResult>) -> PickResult {
        let prefill = prefill.and_then(|picked| Some((&picked.context, picked.position()?)));
        let route = context.request().route;
        let is_free = route.kind == Kind::Utility && *route != PASSTHROUGH;
        let verdict = self.policy.ask(&context, prefill).and_then(|verdict| match verdict {
            Verdict::Skip if !self.disaggregated.is_some_and(plan::decodes_alone) => {
                Err(Diagnostic::new(&self.policy.name, "`skip` needs vLLM; SGLang cannot decode without prefill"))
            }
            // These cost the engine nothing, and a cancellation is what would free it.
            Verdict::Hold(_) if is_free => Ok(context.effects.best_target().map_or(verdict, Verdict::Go)),
            verdict => Ok(verdict),
        });
        let fallback = || match self.on_error {
            OnError::LeastLoaded => Policy::fallback(&context),
            OnError::Reject => Verdict::Reject(Refusal::unavailable("policy_failed", "The routing policy failed.")),
        };
        match verdict {
            Ok(verdict) => PickResult { context, verdict, error: None },
            Err(error) => PickResult { verdict: fallback(), context, error: Some(error) },
        }
    }

    fn note_failure(&self, error: &Diagnostic) {
        throttled!(error, "pool {}: {error}", self.name);
        self.state.script_errors.count.fetch_add(1, Ordering::Relaxed);
        *self.state.script_errors.last.lock() = Some(error.clone());
    }
}

impl PickResult {
    pub fn position(&self) -> Option<u32> {
        if let Verdict::Go(position) = self.verdict { Some(position) } else { None }
    }

    /// `prefilled` says that another leg computes the prompt.
    fn claim(&self, prefilled: bool) -> Option<Claim> {
        Some(self.claim_on(self.position()?, prefilled))
    }

    fn claim_on(&self, position: u32, prefilled: bool) -> Claim {
        let (context, request) = (&self.context, self.context.request());
        let target = context.targets[position as usize].clone();
        let (tokens, runs_model) = (request.rough_tokens(), request.route.kind != Kind::Utility);
        let cached = context.effects.matched.get().filter(|_| runs_model).map(|found| found.cached_tokens(target.slot));
        Claim {
            work: if runs_model && !prefilled { tokens.saturating_sub(cached.unwrap_or(0)) } else { 0 },
            visible: request.stream || context.leg == Role::Prefill || request.route.kind == Kind::Pooling,
            tenant: request.tenant.clone().filter(|_| context.leg != Role::Prefill),
            is_own: true,
            target,
            tokens,
            cached,
        }
    }

    /// Records where the prompt and the session went, if the script cares.
    fn remember(&self) {
        let (context, Some(position)) = (&self.context, self.position()) else { return };
        let target = &context.targets[position as usize];
        if context.effects.matched.get().is_some() && context.request().route.kind != Kind::Utility {
            let prompt = context.request().prompt();
            context.fleet.place(target, prompt);
            context.fleet.emit(FleetEvent::Placed(target, prompt));
        }
        if let Some(session) = *context.effects.sticky.lock() {
            context.fleet.sticky.lock().put(session, target.id);
            context.fleet.emit(FleetEvent::Bound(target, session));
        }
    }
}
