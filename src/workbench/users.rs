//! More or fewer users of the same kind.
//!
//! A trace that is only played faster keeps its number of conversations, so the caches hold them as easily as before.
//! Here conversations are copied instead. A copy keeps its pace and its system prompt, and the rest of its text is new.

use foldhash::{HashMap, HashSet};

use super::workload::Arrival;
use crate::clock::Seconds;
use crate::request::{Block, mix};

/// A copy starts up to this much later, or a tenth of the trace. So it keeps the busy hours, but not each burst.
const MAX_SHIFT: Seconds = 60.0;
/// A prefix is common to users if prompts go on from it in this many ways, and in one for each so many requests.
const LEAST_BRANCHES: usize = 8;
const REQUESTS_PER_BRANCH: usize = 500;

/// The traffic of `factor` times as many users, over the same time.
pub fn multiply(arrivals: &[Arrival], factor: f64) -> Vec<Arrival> {
    let start = arrivals.first().map_or(0.0, |first| first.at);
    let end = arrivals.last().map_or(0.0, |last| last.at);
    let common = common_blocks(arrivals);
    let mut multiplied = Vec::new();
    for (index, arrival) in (0..).zip(arrivals) {
        let first_own = arrival.prompt.blocks.partition_point(|block| common.contains(&block.hash));
        let own_start = arrival.prompt.blocks.get(first_own).map(|block| block.hash);
        let conversation = arrival.session.or(own_start).unwrap_or(index);
        let copies = (factor + uniform(conversation)) as u64;
        if copies > 0 {
            multiplied.push(arrival.clone());
        }
        for number in 1..copies {
            let mut copy = arrival.clone();
            let mut salt = mix(number);
            copy.at += uniform(conversation ^ salt) * MAX_SHIFT.min((end - start) / 10.0);
            // What falls past the end comes at the start instead, as the last turns of yet another user.
            if copy.at > end {
                copy.at -= end - start;
                salt = mix(salt);
            }
            for block in &mut copy.prompt.blocks[first_own..] {
                block.hash = mix(block.hash ^ salt);
            }
            copy.session = copy.session.map(|id| id ^ salt);
            multiplied.push(copy);
        }
    }
    multiplied.sort_by(|a, b| a.at.total_cmp(&b.at));
    multiplied
}

/// The blocks of the prefixes that new users would have too. A conversation is a chain, however long it is, whereas many
/// prompts part ways at the end of a system prompt.
fn common_blocks(arrivals: &[Arrival]) -> HashSet<u64> {
    let mut seen = HashSet::default();
    let mut branches = HashMap::<u64, usize>::default();
    for arrival in arrivals {
        let blocks = &arrival.prompt.blocks;
        let known = blocks.partition_point(|block| seen.contains(&block.hash));
        seen.extend(blocks[known..].iter().map(|block| block.hash));
        if let Some(fork) = blocks[..known].last() {
            *branches.entry(fork.hash).or_default() += 1;
        }
    }
    let least = LEAST_BRANCHES.max(arrivals.len() / REQUESTS_PER_BRANCH);
    let is_fork = |block: &Block| branches.get(&block.hash).is_some_and(|count| *count >= least);
    let mut common = HashSet::default();
    for blocks in arrivals.iter().map(|arrival| &arrival.prompt.blocks) {
        if let Some(last) = blocks.iter().rposition(is_fork).filter(|last| !common.contains(&blocks[*last].hash)) {
            common.extend(blocks[..=last].iter().map(|block| block.hash));
        }
    }
    common
}

/// From 0 to just under 1, and always the same for one seed.
fn uniform(seed: u64) -> f64 {
    (mix(seed.wrapping_add(1)) >> 32) as f64 / (1_u64 << 32) as f64
}
