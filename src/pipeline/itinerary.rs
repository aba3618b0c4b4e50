//! One request's way through the routes and fallbacks of its public name.

use std::sync::Arc;

use http::StatusCode;

use super::failure::{Failure, Fault};
use crate::config::Period;
use crate::control::{Destination, Gateway, PublicModel, ServedPool, Snapshot};
use crate::error::Refusal;
use crate::request::Request;

/// The estimate of a prompt's tokens is rough, so it rules a route out only if it is this many times the context.
const SURELY_TOO_LONG: u32 = 2;

/// Why a request leaves one place for the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Setback {
    NoWorker,
    Failed,
    TooLong,
    /// It has been held for `spill_after`, and may come back if the fallbacks fail.
    Spilled,
}

pub struct Itinerary {
    name: Arc<str>,
    conversation: u64,
    spill_after: Option<Period>,
    pub current: Destination,
    /// Whether the current place is one of the name's fallbacks.
    pub is_at_fallback: bool,
    left: Vec<(Destination, Setback)>,
}

impl Setback {
    /// `None` if the request would fare no better elsewhere.
    pub fn of_failure(failure: &Failure) -> Option<Self> {
        if failure.is_too_long() {
            return Some(Self::TooLong);
        }
        // These tell of a wrong key, a model that has gone, or a server that is overloaded in its own way.
        let is_the_pools = |status: StatusCode| matches!(status.as_u16(), 401..=405 | 408 | 501..);
        match failure.fault() {
            Fault::Busy | Fault::Unproven | Fault::Worker => Some(Self::Failed),
            Fault::Client if !failure.is_aborted() && failure.cause.status().is_some_and(is_the_pools) => {
                Some(Self::Failed)
            }
            Fault::Gateway | Fault::Client | Fault::TooLong(_) => None,
        }
    }

    /// A script's own refusal is final.
    pub fn of_refusal(refusal: &Refusal) -> Option<Self> {
        match refusal.code {
            "no_worker" => Some(Self::NoWorker),
            "queue_full" | "queue_timeout" => Some(Self::Failed),
            _ => None,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::NoWorker => "no_worker",
            Self::Failed => "failed",
            Self::TooLong => "too_long",
            Self::Spilled => "spilled",
        }
    }
}

impl Itinerary {
    pub fn new(model: &PublicModel, conversation: u64) -> Self {
        Self {
            name: model.name.clone(),
            conversation,
            spill_after: model.spill_after,
            current: model.route(conversation).clone(),
            is_at_fallback: false,
            left: Vec::new(),
        }
    }

    /// The reason to pass the current place by without trying it, if the request has somewhere else to go.
    pub fn obstacle(&self, snapshot: &Snapshot, request: &Request) -> Option<Setback> {
        let setback = obstacle(snapshot.pool(&self.current.pool), &self.current, request)?;
        self.next(snapshot, request, setback).map(|_| setback)
    }

    /// The next place that could take the request. One that it has spilled from comes last, and the rest only once.
    pub fn next<'a>(
        &self,
        snapshot: &'a Snapshot,
        request: &Request,
        setback: Setback,
    ) -> Option<(&'a Destination, &'a Arc<ServedPool>)> {
        let model = snapshot.public(&self.name)?;
        let left_for = |place| self.left.iter().rfind(|(left, _)| left == place).map(|(_, setback)| *setback);
        let may_go = |place| setback != Setback::Spilled || model.fallbacks.contains(place);
        let untried = model.order(self.conversation).filter(|place| left_for(*place).is_none() && may_go(*place));
        let spilled = model.order(self.conversation).filter(|place| left_for(*place) == Some(Setback::Spilled));
        let places = untried.chain(spilled.filter(|_| setback != Setback::Spilled));
        places.filter(|place| **place != self.current).find_map(|place| {
            let served = snapshot.pool(&place.pool);
            obstacle(served, place, request).is_none().then_some((place, served?))
        })
    }

    /// Goes on to the next place, and gives its pool.
    pub fn advance(&mut self, snapshot: &Snapshot, request: &Request, setback: Setback) -> Option<Arc<ServedPool>> {
        let (next, served) = self.next(snapshot, request, setback)?;
        self.is_at_fallback = snapshot.public(&self.name)?.is_fallback(next);
        self.left.push((std::mem::replace(&mut self.current, next.clone()), setback));
        Some(served.clone())
    }

    /// Ends when a request that is waiting in the current place's queue should leave it.
    pub async fn impatience(&self, gateway: &Gateway, request: &Request) -> Setback {
        let spill = async {
            let Some(spill_after) = self.spill_after else { return std::future::pending().await };
            tokio::time::sleep(spill_after.0).await;
            gateway.wait_until(|snapshot| self.next(snapshot, request, Setback::Spilled).is_some()).await;
        };
        tokio::select! {
            () = gateway.wait_until(|snapshot| self.obstacle(snapshot, request).is_some()) => Setback::NoWorker,
            () = spill => Setback::Spilled,
        }
    }
}

fn obstacle(served: Option<&Arc<ServedPool>>, place: &Destination, request: &Request) -> Option<Setback> {
    let Some(served) = served.filter(|served| served.is_healthy_for(&place.model)) else {
        return Some(Setback::NoWorker);
    };
    if served.is_hosted && !request.route.path.starts_with("/v1/") {
        return Some(Setback::NoWorker);
    }
    // A small body cannot be too long for any model, which saves asking the workers' contexts.
    let may_be_long = request.batch_size.is_none() && request.route.generates() && request.rough_tokens() > 1024;
    let limit = may_be_long.then(|| served.context_tokens(&place.model)).flatten()?.saturating_mul(SURELY_TOO_LONG);
    (request.rough_tokens() > limit && request.prompt().tokens > limit).then_some(Setback::TooLong)
}
