//! Finds the profile under which a simulated rank, sent what a real one was sent, answers as that one did.
//!
//! Queueing, batching and chunked prefill are all in the simulation, so the times need not come from an idle worker, or
//! from the policy that is then replayed.

use std::ops::Range;

use fastrand::Rng;

use super::profile::Profile;
use super::rank::{Rank, Task};
use super::timings::Timed;
use crate::clock::Seconds;
use crate::request::Prompt;

const LEAST_LEGS: usize = 12;
/// These bound the work for one worker, however long the trace is.
const MOST_LEGS: usize = 400;
const MOST_RANKS: usize = 2;
const MOVES: usize = 300;

/// Times are compared as ratios, after this is added, so that a millisecond's jitter in a short one counts for little.
const JITTER: Seconds = 0.005;
/// A ratio's logarithm counts by its square up to about this, and only in proportion beyond, as outliers should.
const USUAL_ERROR: f64 = 0.1;
/// The weight of the error in the mean times, against that in each time.
const MEAN_WEIGHT: f64 = 2.0;
/// A cap on running requests is believed if it leaves no more than this share of the error.
const CAPPED_ERROR: f64 = 0.8;

/// The logarithms of the factors by which each figure differs from the first guess.
type Point = [f64; 7];
/// How far each of them moves at a time. The times depend strongly on the first two.
const STRIDES: Point = [1.0, 1.0, 4.0, 4.0, 4.0, 3.0, 4.0];
/// The pull on each toward the first guess. It is strong for the shape of the curves, since noise in the times of short
/// prompts and small batches would otherwise decide those of long and large ones.
const PULLS: Point = [0.01, 0.01, 0.4, 0.1, 0.2, 0.2, 0.01];
const MAX_LOG_FACTOR: f64 = 9.0;

/// A rank's busiest stretch. The legs around `scored` are there for the load that they add.
struct Stretch<'a> {
    legs: Vec<&'a Timed>,
    scored: Range<usize>,
}

struct Problem<'a> {
    stretches: &'a [Stretch<'a>],
    guess: Profile,
    /// The usual batch, and the usual prompt.
    requests: f64,
    tokens: f64,
}

/// `None` if the worker has too few timed legs.
pub fn fit(ranks: &[Vec<Timed>], prior: Profile) -> Option<Profile> {
    let mut ranks = Vec::from_iter(ranks.iter().filter(|legs| !legs.is_empty()));
    ranks.sort_by_key(|legs| std::cmp::Reverse(legs.len()));
    // Ranks with few legs cost little, so more of them are taken.
    let count = MOST_RANKS.max(MOST_LEGS / ranks.first()?.len()).min(ranks.len());
    let stretches = Vec::from_iter(ranks[..count].iter().map(|legs| Stretch::busiest(legs, count)));
    let scored = || stretches.iter().flat_map(|stretch| &stretch.legs[stretch.scored.clone()]);
    if scored().count() < LEAST_LEGS {
        return None;
    }

    let mut paces = Vec::from_iter(
        scored()
            .filter(|leg| leg.output > 1)
            .filter_map(|leg| Some((leg.last_token? - leg.first_token.unwrap_or(0.0)) / f64::from(leg.output))),
    );
    paces.sort_by(f64::total_cmp);
    let guess = Profile {
        step: paces.get(paces.len() / 10).map_or(prior.step, |pace| pace.max(1e-5)),
        prefill_doubles_at: 200_000.0,
        delay: prior.delay.max(0.002),
        ..prior
    };
    let requests = 1.0 + stretches[0].mean_open();
    let tokens = scored().map(|leg| f64::from(leg.tokens)).sum::<f64>() / scored().count() as f64;
    let solve = |max_running| {
        Problem { stretches: &stretches, guess: Profile { max_running, ..guess }, requests, tokens }.solve()
    };

    let (profile, error) = solve(prior.max_running);
    let decoding = stretches.iter().map(|stretch| stretch.peak(|leg| leg.first_token.unwrap_or(0.0))).max()?;
    let open = stretches.iter().map(|stretch| stretch.peak(|_| 0.0)).max()?;
    if prior.max_running.is_none() && open > decoding && decoding > 0 {
        let (capped, capped_error) = solve(Some(decoding));
        if capped_error < CAPPED_ERROR * error {
            return Some(capped);
        }
    }
    Some(profile)
}

impl<'a> Stretch<'a> {
    /// The work is shared among this many `ranks`.
    fn busiest(legs: &'a [Timed], ranks: usize) -> Self {
        let count = (MOST_LEGS / ranks).min(legs.len());
        let span = |start: &usize| legs[start + count - 1].sent - legs[*start].sent;
        let start = (0..=legs.len() - count).min_by(|a, b| span(a).total_cmp(&span(b))).unwrap_or(0);
        let (before, rest) = legs.split_at(start);
        let end = rest[..count].iter().map(|leg| leg.ended).fold(0.0, f64::max);

        let mut kept = Vec::from_iter(before.iter().filter(|leg| leg.ended > rest[0].sent));
        let scored = kept.len()..kept.len() + count;
        kept.extend(rest.iter().take_while(|leg| leg.sent <= end));
        Self { legs: kept, scored }
    }

    /// The mean number of legs that a scored one found open.
    fn mean_open(&self) -> f64 {
        let found = |index: usize| self.legs[..index].iter().filter(|leg| leg.ended > self.legs[index].sent).count();
        self.scored.clone().map(found).sum::<usize>() as f64 / self.scored.len() as f64
    }

    /// The most legs that were open at once, counting each from `start` after it was sent.
    fn peak(&self, start: impl Fn(&Timed) -> Seconds) -> u32 {
        // A leg's last bytes may be passed on just after the first token of the one that took its place.
        let changes = self.legs.iter().flat_map(|leg| [(leg.sent + start(leg), 1), (leg.ended - JITTER, -1)]);
        let mut changes = Vec::from_iter(changes);
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut open, mut peak) = (0, 0);
        for (_, change) in changes {
            open += change;
            peak = open.max(peak);
        }
        peak as u32
    }

    /// Each leg's latency to its first token and to its last.
    fn simulate(&self, profile: Profile) -> Vec<(Seconds, Seconds)> {
        // The hits are known, and the prefixes that legs share are not, so memory is left out.
        let mut rank = Rank::new(Profile { kv_tokens: u64::MAX, ..profile });
        let mut latencies = vec![(0.0, 0.0); self.legs.len()];
        let mut pending = self.legs.iter().enumerate().peekable();
        let mut now = 0.0;
        loop {
            while let Some((index, leg)) = pending.next_if(|(_, leg)| leg.sent + profile.delay <= now) {
                let prompt = Prompt { tokens: leg.tokens, blocks: Vec::new() };
                rank.submit(Task::new(index, prompt, leg.output).with_work(leg.work));
            }
            let next = pending.peek().map(|(_, leg)| leg.sent + profile.delay);
            now += rank.coast(next.map_or(Seconds::INFINITY, |next| next - now));
            let Some(step) = rank.start_step() else {
                let Some(next) = next else { return latencies };
                now = next;
                continue;
            };
            now += step;
            rank.finish_step(|task| {
                if task.generated == 1 {
                    latencies[task.owner].0 = now - self.legs[task.owner].sent;
                }
                if task.is_done() {
                    latencies[task.owner].1 = now - self.legs[task.owner].sent;
                }
                true
            });
        }
    }
}

impl Problem<'_> {
    /// The error has no gradient to follow, so this tries seeded moves that shrink, and goes on with any that helps.
    fn solve(&self) -> (Profile, f64) {
        let mut rng = Rng::with_seed(0);
        let mut best = Point::default();
        let mut least = self.error(best);
        for turn in 0..MOVES {
            let reach = 0.1_f64.powf(turn as f64 / MOVES as f64 + rng.f64());
            let moved = [turn % STRIDES.len(), rng.usize(..STRIDES.len())];
            let mut stride = Point::default();
            for axis in moved {
                stride[axis] = reach * STRIDES[axis] * (2.0 * rng.f64() - 1.0);
            }
            for mut scale in [1.0, -1.0] {
                loop {
                    let point = std::array::from_fn(|axis| {
                        (best[axis] + scale * stride[axis]).clamp(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)
                    });
                    let error = self.error(point);
                    if error.is_nan() || error >= least {
                        break;
                    }
                    (best, least) = (point, error);
                    scale *= 2.0;
                }
                if scale.abs() > 1.0 {
                    break;
                }
            }
        }
        (self.profile(best), least)
    }

    fn profile(&self, point: Point) -> Profile {
        let guess = self.guess;
        let [rate, step, prefill_doubles, requests, context, step_tokens, delay] = point.map(f64::exp);
        let shape = Profile {
            prefill_doubles_at: guess.prefill_doubles_at * prefill_doubles,
            step_doubles_at_requests: guess.step_doubles_at_requests * requests,
            step_doubles_at_context: guess.step_doubles_at_context * context,
            step_tokens: (f64::from(guess.step_tokens) * step_tokens).clamp(64.0, 262_144.0) as u32,
            delay: guess.delay * delay,
            ..guess
        };
        // The usual prompt and the usual batch keep their times as the shape changes, so each figure can move alone.
        let prompt_time = |profile: Profile| profile.prefill_time(0, self.tokens as u32 + 1);
        let batch_time = |profile: Profile| profile.step_time(self.requests, self.requests * self.tokens);
        Profile {
            prefill_rate: guess.prefill_rate * rate * prompt_time(shape) / prompt_time(guess),
            step: guess.step * step * batch_time(guess) / batch_time(shape),
            ..shape
        }
    }

    fn error(&self, point: Point) -> f64 {
        let profile = self.profile(point);
        let (mut first_tokens, mut answers) = (Comparison::default(), Comparison::default());
        for stretch in self.stretches {
            let latencies = stretch.simulate(profile);
            for index in stretch.scored.clone() {
                let (leg, (first, last)) = (stretch.legs[index], latencies[index]);
                if let Some(real) = leg.first_token {
                    first_tokens.add(first, real);
                }
                match (leg.first_token, leg.last_token) {
                    (Some(real_first), Some(real)) if leg.output > 1 => answers.add(last - first, real - real_first),
                    (None, Some(real)) => answers.add(last, real),
                    _ => {}
                }
            }
        }
        let pull: f64 = point.iter().zip(PULLS).map(|(log, pull)| pull * log.abs()).sum();
        first_tokens.error() + answers.error() + pull
    }
}

/// Simulated times against real ones.
#[derive(Default)]
struct Comparison {
    count: f64,
    simulated: Seconds,
    real: Seconds,
    error: f64,
}

impl Comparison {
    fn add(&mut self, simulated: Seconds, real: Seconds) {
        self.count += 1.0;
        self.simulated += simulated;
        self.real += real;
        self.error += distance(simulated, real);
    }

    fn error(&self) -> f64 {
        self.error + MEAN_WEIGHT * self.count * distance(self.simulated, self.real)
    }
}

fn distance(simulated: Seconds, real: Seconds) -> f64 {
    ((simulated + JITTER) / (real + JITTER)).ln().hypot(USUAL_ERROR) - USUAL_ERROR
}
