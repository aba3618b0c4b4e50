//! Enters what the other gateways report into this one's fleet.

use std::sync::Arc;

use foldhash::HashMap;

use super::message::{Change, Delta, GatewayId, Memory, Opening, Subject};
use crate::clock::Seconds;
use crate::fleet::{Claim, Fleet, Lease, Target};
use crate::request::{Block, Prompt};
use crate::scheduler::Pool;

/// A gateway that is silent for this long is taken for dead.
const EXPIRY: Seconds = 3.0;
/// Later turns are shared, since a request has to wait for its turn.
const LAST_TURN: usize = 2;
const ALONE: (usize, usize) = (0, 1);

/// Dropping it gives back all the load that it has mirrored.
pub struct Peers {
    own_id: GatewayId,
    known: Known,
    peers: HashMap<GatewayId, Peer>,
}

/// The pool as this gateway has it. Reports of any other target are ignored.
struct Known {
    fleet: Arc<Fleet>,
    targets: HashMap<u64, Target>,
    /// This gateway's place among how many, as the targets' turns now have it.
    replica_index: (usize, usize),
}

#[derive(Default)]
struct Peer {
    last_number: u64,
    last_heard: Seconds,
    leases: HashMap<u64, Lease>,
}

impl Peers {
    pub fn new(own_id: GatewayId, pool: &Pool) -> Self {
        Self { own_id, known: Known::of(pool), peers: HashMap::default() }
    }

    pub fn renew(&mut self, pool: &Pool) {
        self.known = Known::of(pool);
    }

    /// Forgets the dead, and counts the rest with this one.
    pub fn alive(&mut self, now: Seconds) -> usize {
        self.peers.retain(|_, peer| now - peer.last_heard < EXPIRY);
        let place = self.peers.keys().filter(|id| **id < self.own_id).count();
        self.known.set_replica_index((place, self.peers.len() + 1));
        self.peers.len() + 1
    }

    /// True if the sender's load is known now. If not, that takes a full sync.
    pub fn hear(&mut self, delta: Delta, now: Seconds) -> bool {
        let followed = self.peers.remove(&delta.from).filter(|peer| peer.last_number + 1 == delta.number);
        let (mut peer, changes) = match (followed, delta.full_sync) {
            (Some(peer), _) => (peer, delta.changes),
            (None, Some(full_sync)) => (Peer::default(), full_sync.into_iter().map(Change::Opened).collect()),
            (None, None) => return false,
        };
        if let Some(sessions) = delta.sessions {
            self.known.fleet.catch_up(sessions, now);
        }
        for change in changes {
            match change {
                Change::Opened(opening) => peer.leases.extend(self.known.mirror(opening, now)),
                Change::Answered(lease) => _ = peer.leases.get_mut(&lease).map(|lease| lease.first_token(now)),
                Change::UsageReported(lease, prompt, cached) => {
                    if let Some(lease) = peer.leases.get_mut(&lease) {
                        lease.saw_usage(prompt, cached);
                    }
                }
                Change::Completed(lease, output) => _ = peer.leases.remove(&lease).map(|it| it.complete(now, output)),
                Change::Closed(lease) => _ = peer.leases.remove(&lease),
            }
        }
        self.peers.insert(delta.from, Peer { last_number: delta.number, last_heard: now, ..peer });
        true
    }

    pub fn recall(&self, memory: Memory) {
        let (fleet, Some(target)) = (&self.known.fleet, self.known.targets.get(&memory.target)) else { return };
        match memory.of {
            // Our own too: where two gateways bind a session at once, all end up with the one that was stored last.
            Subject::Session(session) => fleet.mirror_binding(session, target),
            _ if memory.from == self.own_id => {}
            Subject::Prompt(_, blocks) if !blocks.is_sorted_by_key(|(_, end)| end) => {}
            Subject::Prompt(tokens, blocks) => {
                let blocks = Vec::from_iter(blocks.into_iter().map(|(hash, end)| Block { hash, end }));
                fleet.mirror_placement(target, &Prompt { tokens, blocks });
            }
            Subject::Retraction(hashes) => fleet.retract(target, hashes.into_iter()),
        }
    }
}

impl Known {
    fn of(pool: &Pool) -> Self {
        let targets = pool.targets.iter().map(|target| (target.id, target.clone())).collect();
        Self { fleet: pool.state.fleet.clone(), targets, replica_index: ALONE }
    }

    /// Deals the targets out so that each has one gateway that is first for it, and all are first equally often.
    fn set_replica_index(&mut self, replica_index @ (place, gateways): (usize, usize)) {
        if std::mem::replace(&mut self.replica_index, replica_index) == replica_index {
            return;
        }
        let mut targets = Vec::from_iter(self.targets.values());
        targets.sort_by_key(|target| (target.worker.role as u8, target.id));
        let turns = (place..).map(|turn| (turn % gateways).min(LAST_TURN) as u32);
        self.fleet.set_turns(targets.into_iter().zip(turns));
    }

    fn mirror(&self, opening: Opening, now: Seconds) -> Option<(u64, Lease)> {
        let Opening { lease, target, tokens, work, visible, tenant, footprint, age } = opening;
        let target = self.targets.get(&target)?.clone();
        let claim = Claim { target, tokens, cached: None, work, visible, tenant, footprint, is_own: false };
        Some((lease, self.fleet.mirror(claim, now - age.max(0.0))?))
    }
}

impl Drop for Known {
    fn drop(&mut self) {
        self.set_replica_index(ALONE);
    }
}
