//! Hashes token ids one at a time, so that a prompt gives the same blocks however an engine cuts it into its own.

use crate::request::{Block, mix};

/// A prefix, reduced to what it takes to go on from it.
#[derive(Clone, Copy, Default)]
pub struct Chain {
    hash: u64,
    pub tokens: u32,
}

impl Chain {
    /// Sets what follows apart from the same tokens with no such key: an adapter's name, a salt, an image.
    pub fn mark(&mut self, key: u64) {
        self.hash = mix(self.hash.rotate_left(17) ^ key);
    }

    /// Gives each block that ends within `ids`. As with text, blocks grow from 16 tokens to 256.
    pub fn extend(&mut self, ids: impl IntoIterator<Item = u32>, mut on_block: impl FnMut(Block)) {
        for id in ids {
            let size = 1 << (self.tokens / 4).clamp(16, 256).ilog2();
            // The high bit keeps a run of zeros from hashing to zero.
            self.hash = mix(self.hash ^ u64::from(id) ^ (1 << 63));
            self.tokens = self.tokens.saturating_add(1);
            if self.tokens & (size - 1) == 0 {
                on_block(Block { hash: self.hash, end: self.tokens });
            }
        }
    }
}
