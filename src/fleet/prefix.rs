//! Which targets hold which prompt prefixes. Each target forgets as its engine does: least recently used first,
//! and the end of a prompt before its start, so whoever holds a block also holds those before it.

use std::collections::hash_map::Entry;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use lru::LruCache;
use smallvec::SmallVec;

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
    /// Sorted.
    caches: SmallVec<[u32; 2]>,
    /// The length of the last prompt whose known part ended here.
    last_tokens: u32,
    /// How many such prompts were not the next turn of the one before.
    forks: u16,
    /// Prompts that have used it since it last spread to another target.
    uses: u16,
}

struct Cache {
    id: u32,
    /// The tokens in each block.
    guessed: LruCache<u64, u32, RandomState>,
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
        self.caches.iter().map(|cache| cache.guessed.len()).sum()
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
            for slot in last_holders.caches.iter().filter_map(|id| self.slots[*id as usize]) {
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
        let before = cache.guessed.len();
        for (index, block) in prompt[..fitting].iter().enumerate().rev() {
            let tokens = block.end - index.checked_sub(1).map_or(0, |before| prompt[before].end);
            cache.store(&mut self.blocks, block.hash, tokens);
        }
        let stored = cache.guessed.len() - before;
        // A new block can be sixteen times the size of an old one.
        cache.evict(&mut self.blocks, 16 * DROPPED_PER_STORE * stored);
        self.drop_retired(DROPPED_PER_STORE * stored);
    }

    /// Each guessed block's hash and own tokens, oldest first.
    pub fn guesses(&self, slot: usize) -> Vec<(u64, u32)> {
        self.caches[slot].guessed.iter().rev().map(|(hash, tokens)| (*hash, *tokens)).collect()
    }

    /// Enters another index's `guesses`.
    pub fn restore(&mut self, slot: usize, guesses: &[(u64, u32)]) {
        let cache = &mut self.caches[slot];
        for (hash, tokens) in guesses {
            cache.store(&mut self.blocks, *hash, *tokens);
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
        self.caches[slot].remove(&mut self.blocks, hash);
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
            if evicted {
                cache.remove(&mut self.blocks, hash);
            }
            if !cache.guessed.contains(&hash) {
                self.blocks.remove(hash, cache.id);
            }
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
        if cache.guessed.is_empty() {
            for (hash, _) in cache.confirmed.extract_if(|_, _| true).take(most) {
                self.blocks.remove(hash, cache.id);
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
        let guessed = LruCache::unbounded_with_hasher(RandomState::default());
        Cache { id, guessed, tokens: 0, max_tokens: 0, max_blocks: 0, confirmed: HashMap::default() }
    }
}

impl Cache {
    fn is_empty(&self) -> bool {
        self.guessed.is_empty() && self.confirmed.is_empty()
    }

    fn store(&mut self, blocks: &mut Blocks, hash: u64, tokens: u32) {
        if self.guessed.put(hash, tokens).is_none() {
            self.tokens += u64::from(tokens);
            blocks.add(hash, self.id);
        }
    }

    fn remove(&mut self, blocks: &mut Blocks, hash: u64) {
        if let Some(tokens) = self.guessed.pop(&hash) {
            self.let_go(blocks, hash, tokens);
        }
    }

    fn let_go(&mut self, blocks: &mut Blocks, hash: u64, tokens: u32) {
        self.tokens -= u64::from(tokens);
        if !self.confirmed.contains_key(&hash) {
            blocks.remove(hash, self.id);
        }
    }

    /// Drops the oldest guesses, but at most `most`, until the rest fit.
    fn evict(&mut self, blocks: &mut Blocks, most: usize) {
        for _ in 0..most {
            let is_over = self.tokens > self.max_tokens || self.guessed.len() > self.max_blocks;
            let Some((oldest, tokens)) = is_over.then(|| self.guessed.pop_lru()).flatten() else { return };
            self.let_go(blocks, oldest, tokens);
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

    fn add(&mut self, hash: u64, cache: u32) {
        let Holders { caches, uses, .. } = self.shard(hash).entry(hash).or_default();
        if let Err(place) = caches.binary_search(&cache) {
            caches.insert(place, cache);
            *uses = 0;
        }
    }

    fn remove(&mut self, hash: u64, cache: u32) {
        if let Entry::Occupied(mut holders) = self.shard(hash).entry(hash) {
            holders.get_mut().caches.retain(|other| *other != cache);
            if holders.get().caches.is_empty() && holders.remove().forks >= SHARED_AFTER_FORKS {
                self.shared_ends.remove(&hash);
            }
        }
    }
}
