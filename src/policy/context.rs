//! What a script is asked: one leg of one request, and the targets that could take it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};

use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::verdict::Effects;
use crate::clock::Seconds;
use crate::config::Role;
use crate::fleet::{Fleet, Match, Recognised, Target};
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
    /// A random number that is the same each time the request is asked about.
    pub draw: u64,
    /// Which of its pool's policies routes it, if there are two.
    pub side: Option<Side>,
    /// From 1.
    pub attempt: u32,
    /// The ids of targets that have failed it.
    pub tried: Vec<u64>,
    /// The URL of the one worker that can serve it.
    pub worker: Option<Arc<str>>,
    /// A worker has found the prompt too long for a context of this many tokens, so only a longer one will do.
    pub too_long_for: Option<u32>,
}

/// What a script can read that lies in neither the request nor the fleet.
#[derive(Clone, Default)]
pub struct Conditions {
    /// Whether the script's selections are noted, for `explain`.
    pub is_explained: bool,
    pub queue_length: usize,
    /// By slot, the prefill of the requests ahead in the queue that wait for each target.
    pub held_tokens: Option<Arc<Vec<f64>>>,
    pub stated: Option<Arc<StatedFacts>>,
    pub doubt: Option<Doubt>,
    /// Whether any batch traffic is in the queue.
    pub has_batch_waiting: bool,
}

/// The targets whose `queued_tokens` are to count only as far as they are proven.
#[derive(Clone, Copy)]
pub enum Doubt {
    Slot(usize),
    All,
}

impl Doubt {
    pub fn covers(self, slot: usize) -> bool {
        match self {
            Self::Slot(doubted) => doubted == slot,
            Self::All => true,
        }
    }
}

/// The facts that a policy's test case states, by name. They take the place of those that would be read.
#[derive(Default)]
pub struct StatedFacts {
    pub request: BTreeMap<&'static str, f64>,
    /// By slot.
    pub targets: Vec<BTreeMap<&'static str, f64>>,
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
    /// For a decode leg, the question about its prefill leg and the position that was chosen.
    pub prefill: Option<(Arc<PickContext>, u32)>,
    pub conditions: Conditions,
    /// Whether the policy has its requests' sessions followed.
    pub follows_sessions: bool,
    /// Set once the script has asked the prefix index.
    pub matched: OnceLock<(Match, Option<Recognised>)>,
    /// Gathered while the script runs, and handed back with its verdict.
    pub effects: Mutex<Effects>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Current,
    Candidate,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Candidate => "candidate",
        }
    }
}

impl PickContext {
    pub fn request(&self) -> &Request {
        &self.routing.request
    }

    pub fn matched(&self) -> &Match {
        &self.look_up().0
    }

    pub fn session(&self) -> Option<&Recognised> {
        self.look_up().1.as_ref()
    }

    fn look_up(&self) -> &(Match, Option<Recognised>) {
        self.matched.get_or_init(|| {
            let request = self.request();
            let mut matched = self.fleet.find(request.prompt());
            let is_followed = self.follows_sessions && request.route.generates() && self.leg != Role::Decode;
            let session = is_followed.then(|| {
                let id = request.session().map(|id| self.key(&id));
                self.fleet.recognise(request.prompt(), &mut matched, id, self.now - self.routing.arrived)
            });
            (matched, session.flatten())
        })
    }

    pub fn note_trait(&self, value: impl Hash) {
        let traits = &mut self.effects.lock().traits;
        *traits = FixedState::with_seed(*traits).hash_one(value);
    }

    /// Hashes a script's key, alike on every gateway and apart for each tenant.
    pub fn key(&self, key: &str) -> u64 {
        let hash = |text: &str| twox_hash::XxHash3_64::oneshot(text.as_bytes());
        mix(hash(key) ^ mix(hash(self.request().tenant.as_deref().unwrap_or_default())))
    }
}
