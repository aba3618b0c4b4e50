//! What the rest of the gateway asks and tells about where prompts are cached and sessions are bound.

use super::event::FleetEvent;
use super::prefix::Match;
use super::state::Fleet;
use super::worker::Target;
use crate::request::Prompt;

/// The index is locked for this many blocks at a time.
const BLOCKS_PER_LOCK: usize = 256;

impl Fleet {
    pub fn find(&self, prompt: &Prompt) -> Match {
        self.index.lock().find(&prompt.blocks)
    }

    pub fn prefix_blocks(&self) -> usize {
        self.index.lock().entries()
    }

    /// Enters a prompt that this gateway has sent to a target.
    pub fn place(&self, target: &Target, prompt: &Prompt) {
        self.mirror_placement(target, prompt);
        self.emit(FleetEvent::Placed { target, prompt });
    }

    /// Enters a prompt that another gateway has sent.
    pub fn mirror_placement(&self, target: &Target, prompt: &Prompt) {
        let mut index = self.index.lock();
        index.count_use(&prompt.blocks, prompt.tokens);
        index.insert(target.slot, &prompt.blocks);
    }

    /// Takes back blocks that never got to a target.
    pub fn retract(&self, target: &Target, hashes: impl Iterator<Item = u64>) {
        let mut index = self.index.lock();
        hashes.for_each(|hash| index.remove(target.slot, hash));
    }

    /// Takes the engine's word that a rank holds these blocks.
    pub fn confirm(&self, slot: usize, blocks: &[u64]) {
        for hashes in blocks.chunks(BLOCKS_PER_LOCK) {
            let mut index = self.index.lock();
            hashes.iter().for_each(|hash| index.confirm(slot, *hash));
        }
    }

    /// Withdraws that word. A block stays as a guess if it was one too, unless the engine has `evicted` it.
    pub fn unconfirm(&self, slot: usize, blocks: &[u64], evicted: bool) {
        for hashes in blocks.chunks(BLOCKS_PER_LOCK) {
            let mut index = self.index.lock();
            hashes.iter().for_each(|hash| index.unconfirm(slot, *hash, evicted));
        }
    }

    /// Takes a rank to have nothing cached.
    pub fn forget_prefixes(&self, slot: usize) {
        self.index.lock().forget(slot);
        // Otherwise its sessions' misses would be taken for a sign of a small cache.
        self.loads.lock().slots[slot].residents.expire(f64::MAX, 0.0);
    }

    /// The id of the target that last served a session.
    pub fn binding(&self, session: u64) -> Option<u64> {
        self.sticky.lock().peek(&session).copied()
    }

    pub fn bind(&self, session: u64, target: &Target) {
        self.mirror_binding(session, target);
        self.emit(FleetEvent::Bound { target, session });
    }

    pub fn mirror_binding(&self, session: u64, target: &Target) {
        self.sticky.lock().put(session, target.id);
    }
}
