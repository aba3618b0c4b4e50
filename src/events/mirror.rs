//! One rank's cache as its events describe it, and the entries of the prefix index that stand on that.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::chain::Chain;
use crate::engine::event::{CacheEvent, EventKind, Number};
use crate::fleet::Fleet;
use crate::request::mix;

/// More than any rank holds at one token a page. Past it, stores are ignored.
const MAX_PAGES: usize = 8 << 20;

/// Dropping it leaves the index with its guesses.
pub struct Mirror {
    fleet: Arc<Fleet>,
    slot: usize,
    /// The engine's blocks, by its own opaque hashes.
    pages: HashMap<u64, CachedPage>,
    /// Our blocks that end within each page. With small pages, most have none.
    blocks: HashMap<u64, SmallVec<[u64; 2]>>,
    /// Stores that continue a prefix which we never saw stored, and so cannot be matched.
    pub orphans: u64,
}

struct CachedPage {
    /// Up to its end.
    chain: Chain,
    /// By tier.
    copies: [u16; 2],
}

impl Mirror {
    pub fn new(fleet: Arc<Fleet>, slot: usize) -> Self {
        Self { fleet, slot, pages: HashMap::default(), blocks: HashMap::default(), orphans: 0 }
    }

    pub fn apply(&mut self, event: &CacheEvent) {
        match (&event.kind, event.tier()) {
            (EventKind::BlockStored, Some(tier)) => self.store(event, tier),
            (EventKind::BlockRemoved, Some(tier)) => self.remove(event, tier),
            (EventKind::AllBlocksCleared, _) => self.clear(),
            _ => {}
        }
    }

    /// Takes the rank to hold nothing.
    pub fn clear(&mut self) {
        self.release();
        self.fleet.forget_prefixes(self.slot);
    }

    /// Withdraws what events have confirmed.
    pub fn release(&mut self) {
        self.pages = HashMap::default();
        self.orphans = 0;
        let blocks = Vec::from_iter(std::mem::take(&mut self.blocks).into_values().flatten());
        self.fleet.unconfirm(self.slot, &blocks, false);
    }

    fn store(&mut self, event: &CacheEvent, tier: usize) {
        let mut chain = match event.parent_block_hash {
            Some(parent) => self.pages.get(&page_key(event, parent)).map(|page| page.chain),
            None => Some(root(event)),
        };
        self.orphans += u64::from(chain.is_none());
        // A copy to another tier may come without tokens, and a sliding window with more than its pages hold.
        let size = event.block_size;
        chain = chain.filter(|_| event.block_hashes.len().checked_mul(size) == Some(event.token_ids.len()));

        let mut confirmed = Vec::new();
        for (position, hash) in event.block_hashes.iter().enumerate() {
            let key = page_key(event, *hash);
            if let Some(page) = self.pages.get_mut(&key) {
                page.copies[tier] = page.copies[tier].saturating_add(event.stores_copies().into()).max(1);
                chain = chain.and(Some(page.chain));
            } else if let Some(chain) = chain.as_mut().filter(|_| self.pages.len() < MAX_PAGES) {
                let keys =
                    event.extra_keys.as_ref().and_then(|keys| keys.get(position)?.as_deref()).unwrap_or_default();
                for key in keys.iter().skip(event.lora_name.iter().len()) {
                    chain.mark(key.0);
                }
                let ids = event.token_ids[position * size..][..size].iter().map(|id| id.0 as u32);
                chain.extend(ids, |block| {
                    self.blocks.entry(key).or_default().push(block.hash);
                    confirmed.push(block.hash);
                });
                self.pages.entry(key).or_insert(CachedPage { chain: *chain, copies: [0; 2] }).copies[tier] = 1;
            }
        }
        self.fleet.confirm(self.slot, &confirmed);
    }

    fn remove(&mut self, event: &CacheEvent, tier: usize) {
        let mut evicted = Vec::new();
        for key in event.block_hashes.iter().map(|hash| page_key(event, *hash)) {
            let Entry::Occupied(mut page) = self.pages.entry(key) else { continue };
            let copies = &mut page.get_mut().copies;
            copies[tier] = copies[tier].saturating_sub(1);
            if *copies == [0; 2] {
                page.remove();
                evicted.extend(self.blocks.remove(&key).unwrap_or_default());
            }
        }
        self.fleet.unconfirm(self.slot, &evicted, true);
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.release();
    }
}

fn root(event: &CacheEvent) -> Chain {
    let mut chain = Chain::default();
    for key in event.namespace() {
        chain.mark(key);
    }
    chain
}

fn page_key(event: &CacheEvent, hash: Number) -> u64 {
    hash.0 ^ mix(event.group_idx.unwrap_or(0))
}
