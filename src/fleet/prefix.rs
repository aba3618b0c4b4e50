//! Which targets hold which prompt prefixes. Each target forgets as its engine does: least recently used first,
//! and the end of a prompt before its start, so whoever holds a block also holds those before it.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use lru::LruCache;
use smallvec::SmallVec;

use crate::request::Block;

/// A prefix counts as shared once this many prompts have parted from it at the same place.
const SHARED_AFTER_FORKS: u16 = 3;

#[derive(Default)]
pub struct PrefixIndex {
    blocks: HashMap<u64, Holders>,
    /// By slot.
    caches: Vec<Cache>,
}

#[derive(Default)]
struct Holders {
    /// Sorted.
    slots: SmallVec<[u32; 2]>,
    /// The length of the last prompt whose known part ended here.
    last_tokens: u32,
    /// How many such prompts were not the next turn of the one before.
    forks: u16,
    /// Prompts that have used it since it last spread to another target.
    uses: u16,
}

struct Cache {
    /// The tokens in each block.
    blocks: LruCache<u64, u32, RandomState>,
    tokens: u64,
    max_tokens: u64,
    max_blocks: usize,
    /// Blocks that the engine says it holds, and how many times. They do not age.
    confirmed: HashMap<u64, u32>,
}

/// How much of one prompt the targets hold.
#[derive(Default)]
pub struct Match {
    by_slot: Vec<u32>,
    /// The leading tokens that many prompts have in common, such as a system prompt.
    pub shared_tokens: u32,
    /// The prompts that have used those since they last spread to another target.
    pub shared_uses: u16,
}

impl Match {
    pub fn cached_tokens(&self, slot: usize) -> u32 {
        self.by_slot.get(slot).copied().unwrap_or(0)
    }
}

impl PrefixIndex {
    pub fn entries(&self) -> usize {
        self.caches.iter().map(|cache| cache.blocks.len()).sum()
    }

    /// Sets what a slot may hold. Nothing at all empties it of guesses.
    pub fn resize(&mut self, slot: usize, max_tokens: u64, max_blocks: usize) {
        let empty = || LruCache::unbounded_with_hasher(RandomState::default());
        while self.caches.len() <= slot {
            self.caches.push(Cache {
                blocks: empty(),
                tokens: 0,
                max_tokens: 0,
                max_blocks: 0,
                confirmed: HashMap::default(),
            });
        }
        (self.caches[slot].max_tokens, self.caches[slot].max_blocks) = (max_tokens, max_blocks);
        self.evict(slot);
        if max_blocks == 0 {
            self.caches[slot].blocks = empty();
        }
    }

    pub fn find(&self, prompt: &[Block]) -> Match {
        let mut found = Match { by_slot: vec![0; self.caches.len()], ..Match::default() };
        let mut held = prompt.iter().map_while(|block| Some((self.blocks.get(&block.hash)?, block.end))).peekable();
        while let Some((holders, end)) = held.next() {
            // Holders only drop out along a prompt, so their depth is written just where some do.
            if held.peek().is_none_or(|(next, _)| next.slots.len() != holders.slots.len()) {
                holders.slots.iter().for_each(|slot| found.by_slot[*slot as usize] = end);
            }
            if holders.forks >= SHARED_AFTER_FORKS {
                (found.shared_tokens, found.shared_uses) = (end, holders.uses);
            }
        }
        found
    }

    /// Notes that a prompt of `tokens` tokens is being served, so as to learn which prefixes are shared.
    pub fn count_use(&mut self, prompt: &[Block], tokens: u32) {
        let known = prompt.partition_point(|block| self.blocks.contains_key(&block.hash));
        for (index, block) in prompt[..known].iter().enumerate() {
            let Some(holders) = self.blocks.get_mut(&block.hash) else { continue };
            holders.uses = holders.uses.saturating_add(1);
            // One conversation only ever grows, so a prompt that is no longer than the last belongs to another.
            if index + 1 == known && tokens <= std::mem::replace(&mut holders.last_tokens, tokens) {
                holders.forks = holders.forks.saturating_add(1);
            }
        }
    }

    pub fn insert(&mut self, slot: usize, prompt: &[Block]) {
        let Some(cache) = self.caches.get(slot) else { return };
        let fitting = prompt.partition_point(|block| u64::from(block.end) <= cache.max_tokens).min(cache.max_blocks);
        for (index, block) in prompt[..fitting].iter().enumerate().rev() {
            self.store(slot, block.hash, block.end - index.checked_sub(1).map_or(0, |before| prompt[before].end));
        }
    }

    pub fn store(&mut self, slot: usize, hash: u64, tokens: u32) {
        let cache = &mut self.caches[slot];
        if cache.blocks.put(hash, tokens).is_none() {
            cache.tokens += u64::from(tokens);
            self.add_holder(slot, hash);
            self.evict(slot);
        }
    }

    pub fn remove(&mut self, slot: usize, hash: u64) {
        let Some(tokens) = self.caches[slot].blocks.pop(&hash) else { return };
        self.caches[slot].tokens -= u64::from(tokens);
        self.release(slot, hash);
    }

    /// Takes the engine's word that it holds a block, until `unconfirm`.
    pub fn confirm(&mut self, slot: usize, hash: u64) {
        *self.caches[slot].confirmed.entry(hash).or_default() += 1;
        self.add_holder(slot, hash);
    }

    /// Leaves the block as a guess if it was one too, unless the engine has `evicted` it.
    pub fn unconfirm(&mut self, slot: usize, hash: u64, evicted: bool) {
        let Entry::Occupied(mut times) = self.caches[slot].confirmed.entry(hash) else { return };
        *times.get_mut() -= 1;
        if *times.get() == 0 {
            times.remove();
            if evicted {
                self.remove(slot, hash);
            }
            self.release(slot, hash);
        }
    }

    /// Empties a slot of guesses.
    pub fn forget(&mut self, slot: usize) {
        while let Some((oldest, _)) = self.caches[slot].blocks.peek_lru() {
            self.remove(slot, *oldest);
        }
    }

    fn add_holder(&mut self, slot: usize, hash: u64) {
        let Holders { slots, uses, .. } = self.blocks.entry(hash).or_default();
        if let Err(place) = slots.binary_search(&(slot as u32)) {
            slots.insert(place, slot as u32);
            *uses = 0;
        }
    }

    fn release(&mut self, slot: usize, hash: u64) {
        let cache = &self.caches[slot];
        if !(cache.confirmed.contains_key(&hash) || cache.blocks.contains(&hash))
            && let Entry::Occupied(mut holders) = self.blocks.entry(hash)
        {
            holders.get_mut().slots.retain(|other| *other != slot as u32);
            if holders.get().slots.is_empty() {
                holders.remove();
            }
        }
    }

    fn evict(&mut self, slot: usize) {
        while let cache = &self.caches[slot]
            && (cache.tokens > cache.max_tokens || cache.blocks.len() > cache.max_blocks)
            && let Some((oldest, _)) = cache.blocks.peek_lru()
        {
            self.remove(slot, *oldest);
        }
    }
}
