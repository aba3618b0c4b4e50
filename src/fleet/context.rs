//! A session's context: the prompt that it sends again, a little longer, with each turn.

use serde::{Deserialize, Serialize};

use crate::clock::Seconds;
use crate::request::Prompt;

/// A shorter prompt is cheap to compute again, and is not followed.
const LEAST_TOKENS: u32 = 1024;
/// Prompts are of one kind if they share at least this many tokens.
const KIND_TOKENS: u32 = 256;

/// What one turn takes up in a cache, and how the next turn is to be recognised.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Footprint {
    /// The hash of a block near its end.
    pub anchor: u64,
    /// The anchor of the turn that it continues.
    pub previous: Option<u64>,
    /// The tokens up to that anchor.
    pub continued_tokens: u32,
    /// The hash of the id that the client gave its session.
    pub session: Option<u64>,
    /// Equal for prompts that start alike, such as those of one kind of agent.
    pub kind: u64,
    /// The prefix that it has in common with other sessions, by its hash, and the rest.
    pub prefix: u64,
    pub prefix_tokens: u32,
    pub own_tokens: u32,
    /// How long it has waited in the gateway.
    pub waited: Seconds,
}

/// A session up to the end of its last turn.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct History {
    pub turns: u32,
    /// That turn's prompt and answer.
    pub tokens: u32,
    /// The answers of all its turns.
    pub output_tokens: u64,
    pub started: Seconds,
    pub ended: Seconds,
}

impl Footprint {
    /// `is_anchor` says whether a hash is that of an earlier turn.
    pub fn of(prompt: &Prompt, shared_tokens: u32, is_anchor: impl Fn(u64) -> bool) -> Option<Self> {
        let blocks = &prompt.blocks;
        let shared = blocks.partition_point(|block| block.end <= shared_tokens);
        // The next turn may write the last few blocks anew.
        let mut anchors = anchor_depths(blocks.len().checked_sub(1 + blocks.len() / 32)?);
        let anchor = anchors.next().filter(|depth| *depth > shared && prompt.tokens >= LEAST_TOKENS)?;
        let earlier = anchor_depths(blocks.len()).take_while(|depth| *depth > shared);
        let previous = earlier.map(|depth| blocks[depth - 1]).find(|block| is_anchor(block.hash));
        let kind = blocks[..shared].iter().find(|block| block.end >= KIND_TOKENS);
        let prefix = blocks[..shared].last();
        let prefix_tokens = prefix.map_or(0, |block| block.end);
        Some(Self {
            anchor: blocks[anchor - 1].hash,
            previous: previous.map(|block| block.hash),
            continued_tokens: previous.map_or(0, |block| block.end),
            session: None,
            kind: kind.map_or(0, |block| block.hash),
            prefix: prefix.map_or(0, |block| block.hash),
            prefix_tokens,
            own_tokens: prompt.tokens - prefix_tokens,
            waited: 0.0,
        })
    }

    pub fn tokens(&self) -> u32 {
        self.prefix_tokens + self.own_tokens
    }
}

/// The counts of blocks at which an anchor may lie, from `most` down: those with four significant bits. So a prompt of any
/// length has a few dozen to look up, and one of them is within an eighth of its end.
fn anchor_depths(most: usize) -> impl Iterator<Item = usize> {
    let round_down = |depth: usize| {
        let dropped_bits = depth.checked_ilog2()?.saturating_sub(3);
        Some(depth >> dropped_bits << dropped_bits)
    };
    std::iter::successors(round_down(most), move |depth| round_down(depth - 1))
}
