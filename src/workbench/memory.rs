//! A simulated rank's KV memory. Running requests pin their blocks, a shared prefix once, and what they leave is a
//! prefix cache that gives way to them, least recently used first.

use foldhash::HashMap;
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::request::{Block, Prompt};

pub struct Memory {
    capacity: u64,
    /// Each with the number of requests that use it.
    pinned: HashMap<u64, u32>,
    /// The tokens of those, and of the running requests beyond their last whole blocks.
    used: u64,
    /// Each with its tokens.
    evictable: LruCache<u64, u32, RandomState>,
    evictable_tokens: u64,
}

impl Memory {
    pub fn new(capacity: u64) -> Self {
        let evictable = LruCache::unbounded_with_hasher(RandomState::default());
        Self { capacity, pinned: HashMap::default(), used: 0, evictable, evictable_tokens: 0 }
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    /// What would be used with this prompt pinned too.
    pub fn used_with(&self, prompt: &Prompt) -> u64 {
        let shared = leading_tokens(&prompt.blocks, |hash| self.pinned.contains_key(hash));
        self.used + u64::from(prompt.tokens - shared)
    }

    /// Pins a prompt, and gives the tokens of it that were cached.
    pub fn pin(&mut self, prompt: &Prompt) -> u32 {
        let cached =
            leading_tokens(&prompt.blocks, |hash| self.pinned.contains_key(hash) || self.evictable.contains(hash));
        for (hash, tokens) in sized(&prompt.blocks) {
            let users = self.pinned.entry(hash).or_default();
            *users += 1;
            if *users == 1 {
                self.used += u64::from(tokens);
                self.evictable_tokens -= self.evictable.pop(&hash).map_or(0, u64::from);
            }
        }
        self.grow(tail(prompt));
        cached
    }

    /// Takes room for tokens that belong to no block.
    pub fn grow(&mut self, tokens: u64) {
        self.used += tokens;
        while self.used + self.evictable_tokens > self.capacity
            && let Some((_, tokens)) = self.evictable.pop_lru()
        {
            self.evictable_tokens -= u64::from(tokens);
        }
    }

    pub fn unpin(&mut self, prompt: &Prompt, generated: u32) {
        self.used -= tail(prompt) + u64::from(generated);
        // The end goes first, so that a prefix outlives the blocks that extend it.
        for (hash, tokens) in sized(&prompt.blocks).rev() {
            let users = self.pinned.get_mut(&hash).expect("it was pinned");
            *users -= 1;
            if *users == 0 {
                self.pinned.remove(&hash);
                self.used -= u64::from(tokens);
                self.evictable.put(hash, tokens);
                self.evictable_tokens += u64::from(tokens);
            }
        }
    }
}

fn leading_tokens(blocks: &[Block], is_held: impl Fn(&u64) -> bool) -> u32 {
    blocks[..blocks.partition_point(|block| is_held(&block.hash))].last().map_or(0, |block| block.end)
}

/// Each block's hash and its own tokens.
fn sized(blocks: &[Block]) -> impl DoubleEndedIterator<Item = (u64, u32)> {
    let start = |index: usize| index.checked_sub(1).map_or(0, |before| blocks[before].end);
    blocks.iter().enumerate().map(move |(index, block)| (block.hash, block.end - start(index)))
}

fn tail(prompt: &Prompt) -> u64 {
    (prompt.tokens - prompt.blocks.last().map_or(0, |block| block.end)).into()
}
