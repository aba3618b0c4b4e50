//! One request's way through the routes and fallbacks of its public name.

use std::sync::Arc;

use http::StatusCode;

use super::failure::{Failure, Fault};
use super::search::Search;
use crate::config::Period;
use crate::control::{Destination, PublicModel, ServedPool, Snapshot};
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

/// What a pool's targets must be for it to take a request.
#[derive(Clone, Copy)]
enum Standard {
    Healthy,
    /// They may be ejected.
    Up,
}

/// A destination, with its pool.
pub type Place<'a> = (&'a Destination, &'a Arc<ServedPool>);

pub struct Itinerary {
    name: Arc<str>,
    conversation: u64,
    pub spill_after: Option<Period>,
    pub current: Destination,
    left: Vec<(Destination, Setback)>,
}

impl Setback {
    /// `None` if the request would fare no better elsewhere.
    fn of_failure(failure: &Failure, served: &ServedPool) -> Option<Self> {
        if failure.is_too_long() {
            return Some(Self::TooLong);
        }
        let is_the_pools = |status: StatusCode| match status.as_u16() {
            // A pool with no key of its own is sent the client's.
            401..=403 => served.key.is_some(),
            // The model has gone, or the server is overloaded in its own way.
            404 | 405 | 408 | 501.. => true,
            _ => false,
        };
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
            left: Vec::new(),
        }
    }

    /// The reason to pass the current place by without trying it, if the request has a better one to go to.
    pub fn obstacle(&self, snapshot: &Snapshot, request: &Request) -> Option<Setback> {
        let served = snapshot.pool(&self.current.pool);
        let setback = obstacle(served, &self.current, request, Standard::Healthy)?;
        // Targets that are ejected are only left for some that are not.
        let is_up = obstacle(served, &self.current, request, Standard::Up).is_none();
        let standard = if is_up { Standard::Healthy } else { Standard::Up };
        self.onward(snapshot, request, standard).next().map(|_| setback)
    }

    /// The reason to leave after a failure, if the request has another place to go to.
    pub fn setback(&self, snapshot: &Snapshot, search: &Search, failure: &Failure) -> Option<Setback> {
        // A fallback may refuse what the route that the request has spilled from would take.
        let has_spilled = self.left.last().is_some_and(|(_, setback)| *setback == Setback::Spilled);
        let setback = Setback::of_failure(failure, &search.served).or(has_spilled.then_some(Setback::Failed))?;
        self.next(snapshot, search.request()).map(|_| setback)
    }

    /// The next place that could take the request. One whose targets are all ejected is a last resort.
    pub fn next<'a>(&self, snapshot: &'a Snapshot, request: &Request) -> Option<Place<'a>> {
        let first = |standard| self.onward(snapshot, request, standard).next();
        first(Standard::Healthy).or_else(|| first(Standard::Up))
    }

    /// The fallbacks that a request which is held may spill to, in order.
    pub fn spillways<'a>(&self, snapshot: &'a Snapshot, request: &Request) -> Vec<Place<'a>> {
        let fallbacks = snapshot.public(&self.name).map_or(&[][..], |model| &model.fallbacks);
        let onward = self.onward(snapshot, request, Standard::Healthy);
        onward.filter(|(place, _)| fallbacks.contains(place) && self.left_for(place).is_none()).collect()
    }

    pub fn move_to(&mut self, place: Destination, setback: Setback) {
        self.left.push((std::mem::replace(&mut self.current, place), setback));
    }

    /// Each place is tried once. Those that the request has only spilled from come last.
    fn onward<'a>(
        &self,
        snapshot: &'a Snapshot,
        request: &Request,
        standard: Standard,
    ) -> impl Iterator<Item = Place<'a>> {
        let order = || snapshot.public(&self.name).into_iter().flat_map(|model| model.order(self.conversation));
        let untried = order().filter(|place| self.left_for(place).is_none());
        let spilled = order().filter(|place| self.left_for(place) == Some(Setback::Spilled));
        untried.chain(spilled).filter(|place| **place != self.current).filter_map(move |place| {
            let served = snapshot.pool(&place.pool);
            obstacle(served, place, request, standard).is_none().then_some((place, served?))
        })
    }

    fn left_for(&self, place: &Destination) -> Option<Setback> {
        self.left.iter().rfind(|(left, _)| left == place).map(|(_, setback)| *setback)
    }
}

fn obstacle(
    served: Option<&Arc<ServedPool>>,
    place: &Destination,
    request: &Request,
    standard: Standard,
) -> Option<Setback> {
    let has_target = |served: &&Arc<ServedPool>| match standard {
        Standard::Healthy => served.is_healthy_for(&place.model),
        Standard::Up => served.can_take(&place.model, &[]),
    };
    let Some(served) = served.filter(has_target) else { return Some(Setback::NoWorker) };
    if served.is_hosted && !request.route.path.starts_with("/v1/") {
        return Some(Setback::NoWorker);
    }
    // A small body cannot be too long for any model, which saves asking the workers' contexts.
    let may_be_long = request.batch_size.is_none() && request.route.generates() && request.rough_tokens() > 1024;
    let limit = may_be_long.then(|| served.context_tokens(&place.model)).flatten()?.saturating_mul(SURELY_TOO_LONG);
    (request.rough_tokens() > limit && request.prompt().tokens > limit).then_some(Setback::TooLong)
}
