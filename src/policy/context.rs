//! What a script is asked: one leg of one request, and the targets that could take it.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use foldhash::fast::FixedState;
use parking_lot::Mutex;

use crate::clock::Seconds;
use crate::config::Role;
use crate::fleet::{Fleet, Match, Target};
use crate::request::{Request, mix};

/// A request, and how its search for a target has gone so far.
#[derive(Clone)]
pub struct RoutingRequest {
    pub request: Arc<Request>,
    pub arrived: Seconds,
    /// The pool's work clock at that time.
    pub arrival_tokens: f64,
    /// How far that clock had moved since the request before.
    pub gap_tokens: f64,
    /// From 1.
    pub attempt: u32,
    /// The ids of targets that have failed it.
    pub tried: Vec<u64>,
    /// The URL of the one worker that can serve it.
    pub worker: Option<Arc<str>>,
    /// A worker has found the prompt too long for a context of this many tokens, so only a longer one will do.
    pub too_long_for: Option<u32>,
}

pub struct PickContext {
    pub routing: RoutingRequest,
    pub leg: Role,
    pub now: Seconds,
    pub fleet: Arc<Fleet>,
    /// All of the pool's. Columns span these, so that any two line up.
    pub targets: Arc<[Target]>,
    /// The positions of those that may be chosen, in order.
    pub eligible: Arc<[u32]>,
    /// Those that could take the decode leg, if there is one.
    pub decoders: Option<Arc<[u32]>>,
    pub effects: Effects,
}

/// What the script did on the way to its verdict.
#[derive(Default)]
pub struct Effects {
    /// Set once it has asked the prefix index.
    pub matched: OnceLock<Match>,
    /// A hash of the headers and fields that it read. Requests that differ here may be bound for different targets.
    pub traits: AtomicU64,
    /// The session to bind to the chosen target.
    pub sticky: Mutex<Option<u64>>,
    /// The position that it last chose by a column, and that column.
    pub choice: Mutex<Option<(u32, Arc<[f64]>)>>,
}

impl Effects {
    /// The position that the script last chose by a column.
    pub fn best_target(&self) -> Option<u32> {
        self.choice.lock().as_ref().map(|(position, _)| *position)
    }
}

impl PickContext {
    pub fn request(&self) -> &Request {
        &self.routing.request
    }

    pub fn matched(&self) -> &Match {
        self.effects.matched.get_or_init(|| {
            let blocks = &self.request().prompt().blocks;
            self.fleet.index.lock().find(blocks)
        })
    }

    pub fn note_trait(&self, value: impl Hash) {
        let traits = self.effects.traits.load(Ordering::Relaxed);
        self.effects.traits.store(FixedState::with_seed(traits).hash_one(value), Ordering::Relaxed);
    }

    /// Hashes a script's key, alike on every gateway and apart for each tenant.
    pub fn key(&self, key: &str) -> u64 {
        let hash = |text: &str| twox_hash::XxHash3_64::oneshot(text.as_bytes());
        mix(hash(key) ^ mix(hash(self.request().tenant.as_deref().unwrap_or_default())))
    }
}
