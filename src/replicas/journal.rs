//! What this gateway has done and not yet told. It takes events at any rate, with or without a store, in bounded room.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::message::{Change, Delta, GatewayId, Memory, Opening, Subject, encode};
use crate::clock::Seconds;
use crate::fleet::{Claim, FleetEvent, Target};

/// Past this many, a full sync takes their place.
const MAX_CHANGES: usize = 16_384;
/// Past this, the oldest are forgotten.
const MAX_MEMORY_BYTES: usize = 32 << 20;
const MEMORIES_PER_WRITE: usize = 512;
/// A million tokens.
const MAX_BLOCKS: usize = 4096;
/// A full sync can be large, and takes a moment to come.
const ASK_EVERY: Seconds = 0.25;

pub struct Journal {
    pub id: GatewayId,
    pub has_news: Notify,
    pending: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    /// With the time at which each was sent.
    open: BTreeMap<u64, (Opening, Seconds)>,
    number: u64,
    changes: Vec<Change>,
    owes_full_sync: bool,
    wants_full_sync: bool,
    may_ask_at: Seconds,
    memories: VecDeque<Vec<u8>>,
    memory_bytes: usize,
}

impl Journal {
    pub fn new() -> Self {
        Self { id: fastrand::u64(..), has_news: Notify::new(), pending: Mutex::default() }
    }

    pub fn note(&self, event: FleetEvent) {
        match event {
            FleetEvent::Opened { lease, claim, sent } => self.pending.lock().opened(lease, claim, sent),
            FleetEvent::Answered { lease } => self.pending.lock().answered(lease),
            FleetEvent::UsageReported { lease, prompt_tokens, cached_tokens } => {
                self.pending.lock().push(Change::UsageReported(lease, prompt_tokens, cached_tokens))
            }
            FleetEvent::Completed { lease, output_tokens: output } => {
                self.pending.lock().ended(lease, Change::Completed(lease, output))
            }
            FleetEvent::Closed { lease } => self.pending.lock().ended(lease, Change::Closed(lease)),
            FleetEvent::Placed { prompt, .. } if prompt.blocks.is_empty() => return,
            FleetEvent::Retracted { blocks: [], .. } => return,
            FleetEvent::Placed { target, prompt } => {
                let blocks = prompt.blocks.iter().take(MAX_BLOCKS).map(|block| (block.hash, block.end));
                self.remember(target, Subject::Prompt(prompt.tokens, blocks.collect()));
            }
            FleetEvent::Retracted { target, blocks } => {
                let hashes = blocks.iter().take(MAX_BLOCKS).map(|block| block.hash);
                self.remember(target, Subject::Retraction(hashes.collect()));
            }
            FleetEvent::Bound { target, session } => self.remember(target, Subject::Session(session)),
        }
        self.has_news.notify_one();
    }

    /// For a new connection, on which nobody can be assumed to have heard anything.
    pub fn start_over(&self) {
        let pending = &mut *self.pending.lock();
        pending.drop_changes();
        (pending.wants_full_sync, pending.may_ask_at) = (true, 0.0);
    }

    pub fn ask_for_full_sync(&self) {
        self.pending.lock().wants_full_sync = true;
    }

    pub fn give_full_sync(&self) {
        self.pending.lock().owes_full_sync = true;
        self.has_news.notify_one();
    }

    /// The next delta, and the memories to go with it.
    pub fn take(&self, now: Seconds) -> (Delta, Vec<Vec<u8>>) {
        let pending = &mut *self.pending.lock();
        let memories = Vec::from_iter(pending.memories.drain(..pending.memories.len().min(MEMORIES_PER_WRITE)));
        pending.memory_bytes -= memories.iter().map(Vec::len).sum::<usize>();
        if !pending.memories.is_empty() {
            self.has_news.notify_one();
        }
        let wants_full_sync = now >= pending.may_ask_at && std::mem::take(&mut pending.wants_full_sync);
        if wants_full_sync {
            pending.may_ask_at = now + ASK_EVERY;
        }
        let aged = |(opening, sent): &(Opening, Seconds)| Opening { age: now - sent, ..opening.clone() };
        let full_sync = std::mem::take(&mut pending.owes_full_sync).then(|| pending.open.values().map(aged).collect());
        pending.number += 1;
        let changes = std::mem::take(&mut pending.changes);
        (Delta { from: self.id, number: pending.number, changes, full_sync, sessions: None, wants_full_sync }, memories)
    }

    fn remember(&self, target: &Target, of: Subject) {
        let memory = encode(&Memory { from: self.id, target: target.id, of });
        let pending = &mut *self.pending.lock();
        pending.memory_bytes += memory.len();
        pending.memories.push_back(memory);
        while let Some(oldest) = pending.memories.pop_front_if(|_| pending.memory_bytes > MAX_MEMORY_BYTES) {
            pending.memory_bytes -= oldest.len();
        }
    }
}

impl Pending {
    fn opened(&mut self, lease: u64, claim: &Claim, sent: Seconds) {
        let Claim { tokens, work, visible, footprint, .. } = *claim;
        let opening = Opening {
            lease,
            target: claim.target.id,
            tokens,
            work,
            visible,
            footprint,
            tenant: claim.tenant.clone(),
            age: 0.0,
        };
        self.open.insert(lease, (opening.clone(), sent));
        self.push(Change::Opened(opening));
    }

    fn answered(&mut self, lease: u64) {
        if let Some((opening, _)) = self.open.get_mut(&lease) {
            opening.work = 0;
            self.push(Change::Answered(lease));
        }
    }

    fn ended(&mut self, lease: u64, change: Change) {
        if self.open.remove(&lease).is_some() {
            self.push(change);
        }
    }

    fn push(&mut self, change: Change) {
        self.changes.push(change);
        if self.changes.len() > MAX_CHANGES {
            self.drop_changes();
        }
    }

    /// The skipped number makes everyone go by the full sync.
    fn drop_changes(&mut self) {
        (self.changes, self.number, self.owes_full_sync) = (Vec::new(), self.number + 1, true);
    }
}
