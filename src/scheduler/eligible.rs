//! The rules that hold under every policy: which legs a request has, and which targets may take each.

use std::sync::Arc;

use super::pool::{Pool, by_model};
use crate::clock::Seconds;
use crate::config::Role;
use crate::engine::plan;
use crate::error::Refusal;
use crate::fleet::{OutlierState, Status, Target};
use crate::policy::RoutingRequest;
use crate::request::Request;

/// The positions of the targets that may take each leg. Neither list is empty.
pub struct Candidates {
    pub prefill: Option<Arc<[u32]>>,
    pub main: Arc<[u32]>,
    pub main_role: Role,
}

/// Whether to leave out the targets for which the prompt seems too long.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    Estimated,
    Any,
}

pub enum Shortage {
    /// A worker that might do is being probed for the first time, or is expected to come up.
    NoWorkerYet,
    Refused(Refusal),
}

impl Pool {
    pub(super) fn candidates(&self, routing: &RoutingRequest, fit: Fit, now: Seconds) -> Result<Candidates, Shortage> {
        let request = &*routing.request;
        let alone =
            |role| Ok(Candidates { prefill: None, main: self.eligible(routing, role, fit, now)?, main_role: role });
        let Some(engine) = self.disaggregated else { return alone(Role::Regular) };
        let has_regular = || self.workers.iter().any(|worker| worker.role == Role::Regular);
        let is_too_old = self.unsplit_routes.contains(&request.route.path);
        if plan::can_split(engine, self.connector, request) && !is_too_old {
            let pair = self.eligible(routing, Role::Decode, fit, now).and_then(|main| {
                Ok(Candidates {
                    prefill: Some(self.eligible(routing, Role::Prefill, fit, now)?),
                    main,
                    main_role: Role::Decode,
                })
            });
            pair.or_else(|shortage| if has_regular() { alone(Role::Regular).or(Err(shortage)) } else { Err(shortage) })
        } else if plan::decodes_alone(engine) || !request.route.generates() {
            if has_regular() { alone(Role::Regular).or_else(|_| alone(Role::Decode)) } else { alone(Role::Decode) }
        } else if has_regular() {
            alone(Role::Regular)
        } else if is_too_old {
            let path = request.route.path;
            let message = format!("The workers' release cannot split {path}; upgrade them, or add a regular worker.");
            Err(Shortage::Refused(Refusal::invalid(message)))
        } else {
            let message = "SGLang needs a regular worker for `n` above 1, beam search, or `echo` with `logprobs`.";
            Err(Shortage::Refused(Refusal::invalid(message)))
        }
    }

    fn eligible(&self, routing: &RoutingRequest, role: Role, fit: Fit, now: Seconds) -> Result<Arc<[u32]>, Shortage> {
        let request = &*routing.request;
        let serving = request.model.as_ref().and_then(|model| by_model(&self.serving, model));
        let mut serving = serving.map(|positions| positions.iter().copied().peekable());
        // The client's rank and a stored response are both on the decode side.
        let (rank, worker) =
            if role == Role::Prefill { (None, None) } else { (request.rank, routing.worker.as_deref()) };
        let mut is_able = |position: usize, target: &Target| {
            // A worker that names no model may serve any.
            (serving.as_mut().is_none_or(|rest| rest.next_if_eq(&position).is_some())
                || target.worker.models.is_empty())
                && target.worker.role == role
                && target.worker.status == Status::Up
                && worker.map_or(!target.worker.config.drain, |url| target.worker.url() == url)
                && rank.is_none_or(|rank| target.rank() == rank)
                && routing.too_long_for.is_none_or(|short| target.worker.context_tokens.is_none_or(|own| own > short))
                && !routing.tried.contains(&target.id)
        };

        let candidates = (0..).zip(&*self.targets).filter(|(position, target)| is_able(*position as usize, target));
        // Targets that are ejected still beat having none, unless the client insists on one.
        let worst = if rank.is_some() { OutlierState::HalfOpen } else { OutlierState::Ejected };
        let positions = if self.contexts_differ && fit == Fit::Estimated {
            self.state.fleet.healthiest(long_enough(candidates.collect(), request), worst, now)
        } else {
            self.state.fleet.healthiest(candidates, worst, now)
        };
        if positions.is_empty() { Err(self.shortage(routing, role, rank, now)) } else { Ok(positions.into()) }
    }

    fn shortage(&self, routing: &RoutingRequest, role: Role, rank: Option<i64>, now: Seconds) -> Shortage {
        // One whose role is not known yet counts as regular, and may turn out to be anything.
        let workers = self.workers.iter().filter(|worker| worker.role == role || !worker.ranks_known);
        let ranks = self.targets.iter().filter(|target| target.worker.role == role).map(Target::rank);
        if let Some(rank) = rank.filter(|rank| !ranks.clone().any(|known| known == *rank))
            && let Some((low, high)) = ranks.clone().min().zip(ranks.max())
            && (rank < 0 || workers.clone().all(|worker| worker.ranks_known))
        {
            let gap = if (low..=high).contains(&rank) { " No worker has that rank." } else { "" };
            let message = format!("data_parallel_rank {rank} is out of range [{low}, {}).{gap}", high + 1);
            return Shortage::Refused(Refusal::invalid(message));
        }
        if self.is_probing() || self.awaits_role(routing, role, now) {
            return Shortage::NoWorkerYet;
        }
        let kind = if role == Role::Regular { String::new() } else { format!("{} ", role.name()) };
        let message = match (rank, &routing.request.model) {
            (Some(rank), _) => format!("No {kind}worker with data_parallel_rank {rank} is up."),
            (None, Some(model)) => format!("No {kind}worker is up for the model `{}`.", crate::error::excerpt(model)),
            (None, None) => format!("No {kind}worker is up."),
        };
        Shortage::Refused(Refusal::unavailable("no_worker", message))
    }
}

/// The candidates whose context should hold the request, or else those with the longest.
fn long_enough<'a>(candidates: Vec<(u32, &'a Target)>, request: &Request) -> impl Iterator<Item = (u32, &'a Target)> {
    let context = |target: &Target| target.worker.context_tokens.map_or(f64::INFINITY, f64::from);
    let prompt = f64::from(request.rough_tokens()) / request.batch_size.unwrap_or(1).max(1) as f64;
    let longest = candidates.iter().map(|(_, target)| context(target)).fold(0.0, f64::max);
    let needed = (prompt + request.max_tokens().unwrap_or(0.0)).min(longest);
    candidates.into_iter().filter(move |(_, target)| context(target) >= needed)
}
