//! One cache's blocks, from the most recently used to the least.
//!
//! A prompt's blocks stay next to each other in the list, and mostly in memory too. So a long context that is used again
//! moves to the front in one piece, where a table of keys would look up and move each block.

use crate::request::Block;

/// A block's place in the list, which it keeps until it is removed.
pub type Place = u32;

/// The list is a ring through this place, which holds no block.
pub const FRONT: Place = 0;

#[derive(Clone, Copy, Default)]
struct Node {
    hash: u64,
    tokens: u32,
    newer: Place,
    older: Place,
}

pub struct Recency {
    nodes: Vec<Node>,
    free: Vec<Place>,
    tokens: u64,
}

impl Default for Recency {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], free: Vec::new(), tokens: 0 }
    }
}

impl Recency {
    pub fn blocks(&self) -> usize {
        self.nodes.len() - 1 - self.free.len()
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Each block's hash and own tokens.
    pub fn oldest_first(&self) -> impl Iterator<Item = (u64, u32)> {
        let nodes = std::iter::successors(Some(self.node(FRONT)), |node| Some(self.node(node.newer)));
        nodes.skip(1).take(self.blocks()).map(|node| (node.hash, node.tokens))
    }

    pub fn insert_after(&mut self, newer: Place, hash: u64, tokens: u32) -> Place {
        let place = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() as Place - 1
        });
        self.nodes[place as usize] = Node { hash, tokens, ..Node::default() };
        self.tokens += u64::from(tokens);
        self.link(place, self.node(newer).older);
        self.link(newer, place);
        place
    }

    /// Moves the block at `first` behind `newer`, and with it as many of the `following` as are behind it now. Gives the
    /// place of the last one that it moved, and how many of the `following` those were.
    pub fn move_after(&mut self, newer: Place, first: Place, following: &[Block]) -> (Place, usize) {
        let (mut last, mut count) = (first, 0);
        if first == newer {
            return (last, count);
        }
        for block in following {
            let next = self.node(last).older;
            if next == FRONT || next == newer || self.node(next).hash != block.hash {
                break;
            }
            (last, count) = (next, count + 1);
        }
        self.link(self.node(first).newer, self.node(last).older);
        self.link(last, self.node(newer).older);
        self.link(newer, first);
        (last, count)
    }

    pub fn remove(&mut self, place: Place) {
        let Node { tokens, newer, older, .. } = self.node(place);
        self.link(newer, older);
        self.tokens -= u64::from(tokens);
        self.free.push(place);
    }

    /// The hash of the least recently used block.
    pub fn oldest(&self) -> Option<u64> {
        (self.blocks() > 0).then(|| self.node(self.node(FRONT).newer).hash)
    }

    fn node(&self, place: Place) -> Node {
        self.nodes[place as usize]
    }

    fn link(&mut self, newer: Place, older: Place) {
        self.nodes[newer as usize].older = older;
        self.nodes[older as usize].newer = newer;
    }
}
