use std::collections::BTreeSet;

use fastrand::Rng;
use shunter::fleet::PrefixIndex;
use shunter::request::{Block, mix};

use crate::for_seeds;

/// A path through a small tree, so that prompts often share a start.
fn prompt(rng: &mut Rng) -> Vec<Block> {
    let mut hash = 1;
    let block = |index: u32| {
        hash = mix(hash + rng.u64(1..4));
        Block { hash, end: 16 * index }
    };
    (1..=12).map(block).collect::<Vec<_>>()[..rng.usize(..=12)].to_vec()
}

#[test]
fn each_target_forgets_like_a_plain_lru_cache() {
    for_seeds(100, |rng| {
        // Some are bound by their tokens and some by their share of the index.
        let room: Vec<_> = (0..5).map(|_| (rng.usize(0..40), rng.usize(0..40))).collect();
        let (mut index, mut caches) = (PrefixIndex::default(), vec![Vec::<u64>::new(); room.len()]);
        room.iter()
            .enumerate()
            .for_each(|(slot, (by_tokens, by_count))| index.resize(slot, 16 * *by_tokens as u64, *by_count));
        for _ in 0..200 {
            let (prompt, slot) = (prompt(rng), rng.usize(..room.len()));
            let found = index.find(&prompt);
            for (slot, cache) in caches.iter().enumerate() {
                assert_eq!(
                    found.cached_tokens(slot),
                    16 * prompt.iter().take_while(|block| cache.contains(&block.hash)).count() as u32
                );
            }
            index.insert(slot, &prompt);
            caches[slot].retain(|hash| prompt.iter().all(|block| block.hash != *hash));
            caches[slot].splice(..0, prompt.iter().map(|block| block.hash));
            caches[slot].truncate(room[slot].0.min(room[slot].1));
            assert_eq!(index.entries(), caches.iter().map(Vec::len).sum::<usize>());
        }
    });
}

#[test]
fn a_prefix_is_shared_by_many_conversations_but_not_by_the_turns_of_one() {
    let prefix = [Block { hash: 1, end: 100 }];
    for (lengths, shared) in [([101, 102, 103, 104, 105, 106], 0), ([105, 102, 102, 109, 103, 106], 100)] {
        let mut index = PrefixIndex::default();
        index.resize(0, 1000, 10);
        index.insert(0, &prefix);
        lengths.into_iter().for_each(|tokens| index.count_use(&prefix, tokens));
        assert_eq!(index.find(&prefix).shared_tokens, shared);
    }
}

#[test]
fn a_forgotten_target_holds_nothing_at_once_and_takes_nothing_from_the_others() {
    for_seeds(100, |rng| {
        let mut index = PrefixIndex::default();
        (0..3).for_each(|slot| index.resize(slot, u64::MAX, usize::MAX));
        let mut caches = [(); 3].map(|()| Vec::<u64>::new());
        for _ in 0..300 {
            let (prompt, slot) = (prompt(rng), rng.usize(..3));
            let held = prompt.iter().take_while(|block| caches[slot].contains(&block.hash)).count();
            assert_eq!(index.find(&prompt).cached_tokens(slot), 16 * held as u32);
            if rng.u8(..20) == 0 {
                index.forget(slot);
                caches[slot].clear();
            } else {
                index.insert(slot, &prompt);
                caches[slot].extend(prompt.iter().map(|block| block.hash));
            }
        }
    });
}

#[test]
fn a_trace_that_repeats_a_hash_within_a_prompt_has_it_stored_once() {
    for_seeds(200, |rng| {
        let mut index = PrefixIndex::default();
        index.resize(0, u64::MAX, 1000);
        let mut stored = BTreeSet::new();
        for _ in 0..20 {
            let prompt = Vec::from_iter((1..=rng.u32(..12)).map(|end| Block { hash: rng.u64(..6), end }));
            index.insert(0, &prompt);
            stored.extend(prompt.iter().map(|block| block.hash));
            let mut held = Vec::from_iter(index.guesses(0).into_iter().map(|(hash, _)| hash));
            held.sort_unstable();
            assert_eq!(held, Vec::from_iter(stored.iter().copied()));
        }
    });
}
