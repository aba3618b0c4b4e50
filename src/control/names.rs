//! A public name, and the order in which one conversation tries the places behind it.

use std::fmt;
use std::sync::Arc;

use twox_hash::XxHash3_64;

use crate::config::{ModelConfig, Period};
use crate::request::mix;

pub struct PublicModel {
    pub name: Arc<str>,
    /// Those with a weight above zero.
    routes: Vec<Weighted>,
    /// Those with a weight of zero, which may still hold stored responses.
    retired: Vec<Destination>,
    pub fallbacks: Vec<Destination>,
    pub spill_after: Option<Period>,
}

/// A pool, and the name that its workers are asked for.
#[derive(Clone, PartialEq)]
pub struct Destination {
    pub pool: Arc<str>,
    pub model: Arc<str>,
}

struct Weighted {
    destination: Destination,
    weight: f64,
    /// Depends on the destination alone, so that every gateway splits alike, whatever the order in its file.
    seed: u64,
}

impl PublicModel {
    pub fn new(name: &str, stated: &ModelConfig) -> Self {
        let destination = |pool: &str, model: &Option<String>| Destination {
            pool: pool.into(),
            model: model.as_deref().unwrap_or(name).into(),
        };
        let routes = stated.routes.iter().map(|route| {
            let destination = destination(&route.pool, &route.model);
            let seed = XxHash3_64::oneshot(format!("{}\n{}", destination.pool, destination.model).as_bytes());
            Weighted { destination, weight: route.weight.unwrap_or(1.0), seed }
        });
        let (routes, retired): (Vec<_>, Vec<_>) = routes.partition(|route| route.weight > 0.0);
        Self {
            name: name.into(),
            routes,
            retired: retired.into_iter().map(|route| route.destination).collect(),
            fallbacks: stated.fallbacks.iter().map(|it| destination(&it.pool, &it.model)).collect(),
            spill_after: stated.spill_after,
        }
    }

    pub fn routes(&self) -> impl Iterator<Item = &Destination> {
        self.routes.iter().map(|route| &route.destination)
    }

    /// Every place that the name leads to, or has led to.
    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.routes().chain(&self.retired).chain(&self.fallbacks)
    }

    /// Whether a pool is one that no route names.
    pub fn is_fallback(&self, pool: &str) -> bool {
        self.routes().chain(&self.retired).all(|route| *route.pool != *pool)
    }

    pub fn is_split(&self) -> bool {
        self.routes.len() > 1
    }

    /// The part of all conversations that a route gets.
    pub fn share(&self, destination: &Destination) -> f64 {
        let own = self.routes.iter().filter(|route| route.destination == *destination);
        own.map(|route| route.weight).sum::<f64>() / self.routes.iter().map(|route| route.weight).sum::<f64>()
    }

    /// A conversation's route, by weighted rendezvous hashing. A change of weights moves only as many as it must.
    pub fn route(&self, conversation: u64) -> &Destination {
        let score = |route: &Weighted| {
            let uniform = ((mix(conversation ^ route.seed) >> 11) as f64 + 0.5) / (1_u64 << 53) as f64;
            route.weight / -uniform.ln()
        };
        let best = self.routes.iter().max_by(|a, b| score(a).total_cmp(&score(b)));
        &best.expect("a valid config has a route").destination
    }

    /// A conversation's route, then the fallbacks, and last the other routes.
    pub fn order(&self, conversation: u64) -> impl Iterator<Item = &Destination> {
        let first = self.route(conversation);
        [first].into_iter().chain(&self.fallbacks).chain(self.routes().filter(move |route| *route != first))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` in pool {}", self.model, self.pool)
    }
}
