//! Finds the targets that answer more slowly than their pool.
//!
//! A target is slow only if all of its latest answers were, against the pool's quicker ones. Chance and a passing load
//! seldom do that, and one quick answer clears it.

use serde::{Deserialize, Serialize};

use crate::clock::Seconds;

const POOL_ANSWERS: usize = 64;
const TARGET_ANSWERS: usize = 16;
const ANSWERS_PER_BATCH: u32 = 4;
const ENOUGH: usize = 4;
/// Slowness is believed from this ratio, and in full from its square.
const LEAST_RATIO: f64 = 1.25;
/// A target's standing fades once its pool has had this many answers for each target and none from it.
const MEMORY_ROUNDS: f64 = 64.0;

/// The latest answers' seconds for each output token.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Ring<const N: usize> {
    paces: Vec<f32>,
    seen: usize,
}

impl<const N: usize> Ring<N> {
    fn add(&mut self, pace: f32) {
        match self.paces.get_mut(self.seen % N) {
            Some(oldest) => *oldest = pace,
            None => self.paces.push(pace),
        }
        self.seen += 1;
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PoolPace {
    ring: Ring<POOL_ANSWERS>,
    /// Its lower quartile and its median.
    usual: Option<(f32, f32)>,
    /// Answers for each target, as a clock by which old standings fade.
    rounds: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pace {
    ring: Ring<TARGET_ANSWERS>,
    quickest: Option<f32>,
    passed_over: u32,
    /// The pool's `rounds` at its last answer.
    round: f64,
}

impl Pace {
    /// Answers that end together say the same, so of a target with many `open`, only some are taken.
    pub fn takes_next(&mut self, open: u32) -> bool {
        self.passed_over = (self.passed_over + 1) % open.div_ceil(ANSWERS_PER_BATCH).max(1);
        self.passed_over == 0
    }

    pub fn saw_answer(&mut self, duration: Seconds, output_tokens: u64, pool: &mut PoolPace, targets: usize) {
        let pace = (duration / output_tokens.max(1) as f64) as f32;
        self.ring.add(pace);
        self.quickest = self.ring.paces.iter().copied().reduce(f32::min);
        pool.ring.add(pace);
        pool.rounds += 1.0 / targets as f64;
        self.round = pool.rounds;
        if pool.ring.seen.is_multiple_of(2 * ENOUGH) {
            let mut paces = pool.ring.paces.clone();
            let middle = paces.len() / 2;
            let (quicker, median, _) = paces.select_nth_unstable_by(middle, f32::total_cmp);
            pool.usual = Some((*quicker.select_nth_unstable_by(middle / 2, f32::total_cmp).1, *median));
        }
    }

    /// 1 for a target like the pool's quicker ones, and 0.5 for one whose answers take twice as long.
    pub fn relative_speed(&self, pool: &PoolPace) -> f64 {
        let (Some(quickest), Some((quartile, median))) = (self.quickest, pool.usual) else { return 1.0 };
        let usual = match self.ring.seen {
            ..ENOUGH => return 1.0,
            ENOUGH..TARGET_ANSWERS => median,
            _ => quartile,
        };
        let ratio = f64::from(quickest / usual);
        let belief = (ratio / LEAST_RATIO - 1.0) / (LEAST_RATIO - 1.0);
        let age = (pool.rounds - self.round) / MEMORY_ROUNDS;
        if belief > 0.0 { 1.0 - belief.min(1.0) * (1.0 - 1.0 / ratio) / (1.0 + age * age) } else { 1.0 }
    }

    /// Output tokens a second for one request, at its recent best.
    pub fn decode_rate(&self) -> f64 {
        self.quickest.filter(|pace| *pace > 0.0).map_or(0.0, |pace| 1.0 / f64::from(pace))
    }
}
