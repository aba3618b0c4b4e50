//! Which targets hold which prompt prefixes. Each target forgets as its engine does: least recently used first,
//! and the end of a prompt before its start, so whoever holds a block also holds those before it.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::recency::{FRONT, Place, Recency};
use crate::request::Block;

/// A prefix counts as shared once this many prompts have parted from it at the same place.
const SHARED_AFTER_FORKS: u16 = 3;

/// The table of blocks is split, so that growing one part of it holds up no request.
const SHARDS: usize = 64;
/// A cache that is emptied or made smaller gives up its entries a few at a time: this many for each block that is
/// stored, and this many at each health check.
const DROPPED_PER_STORE: usize = 2;
const DROPPED_PER_TIDY: usize = 1024;

#[derive(Default)]
pub struct PrefixIndex {
    blocks: Blocks,
    /// By slot.
    caches: Vec<Cache>,
    /// Caches that have been forgotten, and whose entries have yet to leave `blocks`.
    retired: Vec<Cache>,
    /// For each cache's id, its slot while it has one.
    slots: Vec<Option<u32>>,
    free_ids: Vec<u32>,
    has_heard_engines: bool,
}

struct Blocks {
    shards: [HashMap<u64, Holders>; SHARDS],
    /// Each block at which a shared prefix ends. They are few, so a whole prompt can be looked up here cheaply.
    shared_ends: HashSet<u64>,
}

#[derive(Default)]
struct Holders {
    /// Each one's id, in order, with the block's place among its guesses. That is `FRONT` if it is only confirmed.
    caches: SmallVec<[(u32, Place); 2]>,
    /// The length of the last prompt whose known part ended here.
    last_tokens: u32,
    /// How many such prompts were not the next turn of the one before.
    forks: u16,
    /// Prompts that have used it since it last spread to another target.
    uses: u16,
}

struct Cache {
    id: u32,
    guessed: Recency,
    max_tokens: u64,
    max_blocks: usize,
    /// Blocks that the engine says it holds, and how many times. They do not age.
    confirmed: HashMap<u64, u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Guess {
    Keep,
    Drop,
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
    /// For a context that a target is known to hold by other means.
    pub fn raise(&mut self, slot: usize, tokens: u32) {
        if let Some(cached) = self.by_slot.get_mut(slot) {
            *cached = tokens.max(*cached);
        }
    }

    /// For a context that no target holds any more, beyond its first `tokens`.
    pub fn cap(&mut self, tokens: u32) {
        for cached in &mut self.by_slot {
            *cached = tokens.min(*cached);
        }
    }

    pub fn cached_tokens(&self, slot: usize) -> u32 {
        self.by_slot.get(slot).copied().unwrap_or(0)
    }
}

impl PrefixIndex {
    pub fn entries(&self) -> usize {
        self.caches.iter().map(|cache| cache.guessed.blocks()).sum()
    }

    /// Sets what a slot may hold.
    pub fn resize(&mut self, slot: usize, max_tokens: u64, max_blocks: usize) {
        while self.caches.len() <= slot {
            let cache = self.new_cache(self.caches.len());
            self.caches.push(cache);
        }
        let cache = &mut self.caches[slot];
        (cache.max_tokens, cache.max_blocks) = (max_tokens, max_blocks);
        cache.evict(&mut self.blocks, DROPPED_PER_TIDY / 16);
    }

    pub fn find(&self, prompt: &[Block]) -> Match {
        let mut found = Match { by_slot: vec![0; self.caches.len()], ..Match::default() };
        let known = &prompt[..self.known_blocks(prompt)];
        // Holders only drop out along a prompt, so a search by halves finds each place where some do.
        let mut rest = known;
        while let Some(holders) = rest.first().and_then(|block| self.blocks.get(block.hash)) {
            let keeps_all = |block: &Block| self.holder_count(block) == holders.caches.len();
            let run = self.leading(rest, keeps_all).max(1);
            let last_holders = self.blocks.get(rest[run - 1].hash).unwrap_or(holders);
            for slot in last_holders.caches.iter().filter_map(|(id, _)| self.slots[*id as usize]) {
                found.by_slot[slot as usize] = rest[run - 1].end;
            }
            rest = &rest[run..];
        }
        if let Some(block) = known.iter().rfind(|block| self.blocks.shared_ends.contains(&block.hash))
            && let Some(holders) = self.blocks.get(block.hash)
        {
            (found.shared_tokens, found.shared_uses) = (block.end, holders.uses);
        }
        found
    }

    /// How many of a prompt's blocks some target holds, from its start.
    fn known_blocks(&self, prompt: &[Block]) -> usize {
        self.leading(prompt, |block| self.blocks.get(block.hash).is_some())
    }

    /// How many blocks pass a test that, by our own guesses, none passes after one has failed it. An engine that tells of
    /// its evictions may leave a hole.
    fn leading(&self, blocks: &[Block], passes: impl Fn(&Block) -> bool) -> usize {
        if self.has_heard_engines {
            blocks.iter().take_while(|block| passes(block)).count()
        } else {
            blocks.partition_point(passes)
        }
    }

    fn holder_count(&self, block: &Block) -> usize {
        self.blocks.get(block.hash).map_or(0, |holders| holders.caches.len())
    }

    /// Notes that a prompt of `tokens` tokens is being served, so as to learn which prefixes are shared.
    pub fn count_use(&mut self, prompt: &[Block], tokens: u32) {
        let Some((last, before)) = prompt[..self.known_blocks(prompt)].split_last() else { return };
        for block in before {
            if self.blocks.shared_ends.contains(&block.hash)
                && let Some(holders) = self.blocks.shard(block.hash).get_mut(&block.hash)
            {
                holders.uses = holders.uses.saturating_add(1);
            }
        }
        let Some(holders) = self.blocks.shard(last.hash).get_mut(&last.hash) else { return };
        holders.uses = holders.uses.saturating_add(1);
        // One conversation only ever grows, so a prompt that is no longer than the last belongs to another.
        if tokens <= std::mem::replace(&mut holders.last_tokens, tokens) {
            holders.forks = holders.forks.saturating_add(1);
        }
        if holders.forks >= SHARED_AFTER_FORKS {
            self.blocks.shared_ends.insert(last.hash);
        }
    }

    pub fn insert(&mut self, slot: usize, prompt: &[Block]) {
        let Some(cache) = self.caches.get_mut(slot) else { return };
        let fitting = prompt.partition_point(|block| u64::from(block.end) <= cache.max_tokens).min(cache.max_blocks);
        let before = cache.guessed.blocks();
        cache.store(&mut self.blocks, &prompt[..fitting]);
        let stored = cache.guessed.blocks() - before;
        // A new block can be sixteen times the size of an old one.
        cache.evict(&mut self.blocks, 16 * DROPPED_PER_STORE * stored);
        self.drop_retired(DROPPED_PER_STORE * stored);
    }

    /// Each guessed block's hash and own tokens, oldest first.
    pub fn guesses(&self, slot: usize) -> Vec<(u64, u32)> {
        self.caches[slot].guessed.oldest_first().collect()
    }

    /// Enters another index's `guesses`.
    pub fn restore(&mut self, slot: usize, guesses: &[(u64, u32)]) {
        let cache = &mut self.caches[slot];
        for &(hash, tokens) in guesses {
            cache.store(&mut self.blocks, &[Block { hash, end: tokens }]);
        }
        cache.evict(&mut self.blocks, usize::MAX);
    }

    /// Each block at which a shared prefix ends.
    pub fn shared_ends(&self) -> Vec<u64> {
        self.blocks.shared_ends.iter().copied().collect()
    }

    pub fn restore_shared_end(&mut self, hash: u64) {
        if let Some(holders) = self.blocks.shard(hash).get_mut(&hash) {
            holders.forks = SHARED_AFTER_FORKS;
            self.blocks.shared_ends.insert(hash);
        }
    }

    pub fn remove(&mut self, slot: usize, hash: u64) {
        self.caches[slot].release(&mut self.blocks, hash, Guess::Drop);
    }

    /// Takes the engine's word that it holds a block, until `unconfirm`.
    pub fn confirm(&mut self, slot: usize, hash: u64) {
        self.has_heard_engines = true;
        let cache = &mut self.caches[slot];
        *cache.confirmed.entry(hash).or_default() += 1;
        self.blocks.add(hash, cache.id);
        self.drop_retired(DROPPED_PER_STORE);
    }

    /// Leaves the block as a guess if it was one too, unless the engine has `evicted` it.
    pub fn unconfirm(&mut self, slot: usize, hash: u64, evicted: bool) {
        let cache = &mut self.caches[slot];
        let Entry::Occupied(mut times) = cache.confirmed.entry(hash) else { return };
        *times.get_mut() -= 1;
        if *times.get() == 0 {
            times.remove();
            cache.release(&mut self.blocks, hash, if evicted { Guess::Drop } else { Guess::Keep });
        }
    }

    /// Empties a slot, at once however much it holds.
    pub fn forget(&mut self, slot: usize) {
        let Some(old) = self.caches.get(slot).filter(|cache| !cache.is_empty()) else { return };
        let Cache { id, max_tokens, max_blocks, .. } = *old;
        self.slots[id as usize] = None;
        let new = Cache { max_tokens, max_blocks, ..self.new_cache(slot) };
        self.retired.push(std::mem::replace(&mut self.caches[slot], new));
    }

    /// Does a little of the work that `forget` has put off.
    pub fn tidy(&mut self) {
        self.drop_retired(DROPPED_PER_TIDY);
    }

    fn drop_retired(&mut self, most: usize) {
        let Some(cache) = self.retired.last_mut() else { return };
        (cache.max_tokens, cache.max_blocks) = (0, 0);
        cache.evict(&mut self.blocks, most);
        if cache.guessed.blocks() == 0 {
            for (hash, _) in cache.confirmed.extract_if(|_, _| true).take(most) {
                self.blocks.remove_if(hash, cache.id, |_| true);
            }
        }
        if let Some(empty) = self.retired.pop_if(|cache| cache.is_empty()) {
            self.free_ids.push(empty.id);
        }
    }

    fn new_cache(&mut self, slot: usize) -> Cache {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[id as usize] = Some(slot as u32);
        Cache { id, guessed: Recency::default(), max_tokens: 0, max_blocks: 0, confirmed: HashMap::default() }
    }
}

impl Cache {
    fn is_empty(&self) -> bool {
        self.guessed.blocks() == 0 && self.confirmed.is_empty()
    }

    /// Makes a prompt's blocks the most recently used, with its start before its end.
    fn store(&mut self, blocks: &mut Blocks, prompt: &[Block]) {
        let (mut newer, mut index) = (FRONT, 0);
        while let Some(block) = prompt.get(index) {
            let place = blocks.add(block.hash, self.id);
            if *place == FRONT {
                let start = prompt[..index].last().map_or(0, |before| before.end);
                *place = self.guessed.insert_after(newer, block.hash, block.end - start);
                newer = *place;
            } else {
                let moved_too;
                (newer, moved_too) = self.guessed.move_after(newer, *place, &prompt[index + 1..]);
                index += moved_too;
            }
            index += 1;
        }
    }

    /// Stops holding a block, unless it is confirmed or is a guess that is kept.
    fn release(&mut self, blocks: &mut Blocks, hash: u64, guess: Guess) {
        blocks.remove_if(hash, self.id, |place| {
            if guess == Guess::Drop && *place != FRONT {
                self.guessed.remove(std::mem::replace(place, FRONT));
            }
            *place == FRONT && !self.confirmed.contains_key(&hash)
        });
    }

    /// Drops the oldest guesses, but at most `most`, until the rest fit.
    fn evict(&mut self, blocks: &mut Blocks, most: usize) {
        for _ in 0..most {
            let is_over = self.guessed.tokens() > self.max_tokens || self.guessed.blocks() > self.max_blocks;
            let Some(oldest) = self.guessed.oldest().filter(|_| is_over) else { return };
            self.release(blocks, oldest, Guess::Drop);
        }
    }
}

impl Default for Blocks {
    fn default() -> Self {
        Self { shards: std::array::from_fn(|_| HashMap::default()), shared_ends: HashSet::default() }
    }
}

impl Blocks {
    fn get(&self, hash: u64) -> Option<&Holders> {
        self.shards[hash as usize % SHARDS].get(&hash)
    }

    fn shard(&mut self, hash: u64) -> &mut HashMap<u64, Holders> {
        &mut self.shards[hash as usize % SHARDS]
    }

    /// Makes a cache one of a block's holders, and gives the block's place there.
    fn add(&mut self, hash: u64, cache: u32) -> &mut Place {
        let Holders { caches, uses, .. } = self.shard(hash).entry(hash).or_default();
        let index = caches.binary_search_by_key(&cache, |(id, _)| *id).unwrap_or_else(|index| {
            caches.insert(index, (cache, FRONT));
            *uses = 0;
            index
        });
        &mut caches[index].1
    }

    /// Takes a cache from a block's holders, if `is_gone` says so on seeing the block's place there.
    fn remove_if(&mut self, hash: u64, cache: u32, is_gone: impl FnOnce(&mut Place) -> bool) {
        let Entry::Occupied(mut holders) = self.shard(hash).entry(hash) else { return };
        let caches = &mut holders.get_mut().caches;
        if let Ok(index) = caches.binary_search_by_key(&cache, |(id, _)| *id)
            && is_gone(&mut caches[index].1)
        {
            caches.remove(index);
        }
        if caches.is_empty() && holders.remove().forks >= SHARED_AFTER_FORKS {
            self.shared_ends.remove(&hash);
        }
    }
}
