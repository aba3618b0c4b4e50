//! What each worker did while a trace was recorded.

use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;

use super::memory::Memory;
use super::workload::Arrival;
use crate::clock::Seconds;
use crate::config::Role;
use crate::observe::Served;

/// A line that claims more than a day is not believed.
const MAX_DURATION: Seconds = 86_400.0;

/// Another size of cache is believed if it leaves less than this share of the error in this many legs' hits.
const RESIZED_ERROR: f64 = 0.6;
const MOST_CACHE_LEGS: usize = 3000;

/// By worker's URL.
pub struct Timings<'a>(BTreeMap<&'a str, WorkerTimings<'a>>);

#[derive(Default)]
pub struct WorkerTimings<'a> {
    /// The legs that each rank was sent.
    pub ranks: BTreeMap<i64, Vec<Leg<'a>>>,
    /// `None` if it was never one of a pair.
    pub role: Option<Role>,
}

#[derive(Clone, Copy)]
pub struct Leg<'a> {
    arrival: &'a Arrival,
    served: &'a Served,
    role: Role,
}

/// One leg as its rank saw it. Latencies are from when it was sent.
#[derive(Clone, Copy)]
pub struct Timed {
    pub sent: Seconds,
    /// When its rank was done with it, at the latest.
    pub ended: Seconds,
    pub tokens: u32,
    /// The tokens that were not cached.
    pub work: u32,
    pub output: u32,
    pub first_token: Option<Seconds>,
    pub last_token: Option<Seconds>,
}

impl<'a> Timings<'a> {
    pub fn of(arrivals: &'a [Arrival]) -> Self {
        let mut workers = BTreeMap::<_, WorkerTimings>::new();
        for arrival in arrivals {
            let Some(served) = arrival.line.as_ref().and_then(|line| line.served.as_ref()) else { continue };
            let mut add = |url: &'a str, rank, role| {
                let worker = workers.entry(url).or_default();
                worker.ranks.entry(rank).or_default().push(Leg { arrival, served, role });
                if role != Role::Regular {
                    worker.role = Some(role);
                }
            };
            match &served.prefill {
                Some((url, rank)) => {
                    add(url, *rank, Role::Prefill);
                    add(&served.worker, served.rank, Role::Decode);
                }
                None => add(&served.worker, served.rank, Role::Regular),
            }
        }
        Self(workers)
    }

    pub fn worker(&self, url: &str) -> Option<&WorkerTimings<'a>> {
        self.0.get(url)
    }
}

impl WorkerTimings<'_> {
    /// The tokens that the gateway estimates for each one that the engine counts.
    pub fn estimate_ratio(&self) -> Option<f64> {
        let (mut estimated, mut counted) = (0.0, 0.0);
        for leg in self.ranks.values().flatten() {
            if let Some(tokens) = leg.served.prompt_tokens {
                estimated += f64::from(leg.arrival.prompt.tokens);
                counted += tokens as f64;
            }
        }
        (counted > 0.0 && estimated > 0.0).then(|| estimated / counted)
    }

    /// The size of cache that explains the hits which the engine reported. It is `stated` unless another does so much
    /// better. `None` if it reported none.
    pub fn cache_tokens(&self, stated: u64) -> Option<u64> {
        let legs = self.ranks.values().max_by_key(|legs| legs.len())?;
        let legs = &legs[..legs.len().min(MOST_CACHE_LEGS)];
        legs.iter().find_map(|leg| leg.reported_cached())?;
        let error = |size: u64| {
            let mut memory = Memory::new(size);
            let gap = |leg: &Leg| {
                let likely = leg.likely_cached(&mut memory);
                leg.reported_cached().map_or(0.0, |reported| f64::from(likely.abs_diff(reported)))
            };
            legs.iter().map(gap).sum::<f64>()
        };
        // Of sizes that do equally well, the nearest to the stated one comes first.
        let factors = (1..=6).flat_map(|step| [step, -step]).map(|step| SQRT_2.powi(step));
        let sizes = factors.map(|factor| (stated as f64 * factor) as u64).map(|size| (error(size), size));
        let (least, size) = sizes.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(if least < RESIZED_ERROR * error(stated) { size } else { stated })
    }

    /// Each rank's legs in order of sending. Hits that the engine did not report are those of a cache of this size.
    pub fn timed(&self, cache_tokens: u64) -> Vec<Vec<Timed>> {
        let of_rank = |legs: &Vec<Leg>| {
            let mut memory = Memory::new(cache_tokens);
            let mut timed = Vec::from_iter(legs.iter().filter_map(|leg| leg.timed(&mut memory)));
            timed.sort_by(|a, b| a.sent.total_cmp(&b.sent));
            timed
        };
        self.ranks.values().map(of_rank).collect()
    }
}

impl Leg<'_> {
    /// Passes its prompt through a cache, and gives the tokens that were there already.
    fn likely_cached(self, memory: &mut Memory) -> u32 {
        let cached = memory.pin(&self.arrival.prompt);
        memory.unpin(&self.arrival.prompt, 0);
        cached
    }

    /// The engine's hit, in the gateway's estimates of tokens. That of a pair is its prefill leg's.
    fn reported_cached(self) -> Option<u32> {
        let share = self.served.cached_tokens? as f64 / self.served.prompt_tokens?.max(1) as f64;
        (self.role != Role::Decode).then(|| (share * f64::from(self.arrival.prompt.tokens)) as u32)
    }

    /// `None` if it is not known when the leg was sent.
    fn timed(self, memory: &mut Memory) -> Option<Timed> {
        let Self { arrival, served, role } = self;
        let tokens = arrival.prompt.tokens;
        let likely_cached = self.likely_cached(memory);
        let cached = self.reported_cached().unwrap_or(likely_cached);

        let (sent, duration) = (served.sent_ms / 1e3, served.duration_ms / 1e3);
        let first_token = served.first_token_ms.map(|ms| ms / 1e3);
        let is_in_order = [0.0, sent, first_token.unwrap_or(sent), duration, MAX_DURATION].is_sorted();
        if served.retried || !is_in_order {
            return None;
        }
        let whole = Timed {
            sent: arrival.at + sent,
            ended: arrival.at + duration,
            tokens,
            work: tokens.saturating_sub(cached),
            output: arrival.output.max(1),
            first_token: first_token.map(|time| time - sent),
            last_token: Some(duration - sent),
        };
        // A pair's first token is taken as the end of one leg and the start of the other.
        Some(match role {
            Role::Regular => whole,
            Role::Prefill => Timed { ended: arrival.at + first_token?, output: 1, last_token: None, ..whole },
            Role::Decode => {
                let start = first_token?;
                let output = whole.output.max(2) - 1;
                let last_token = (arrival.output > 1).then_some(duration - start);
                Timed { sent: arrival.at + start, work: 0, output, first_token: None, last_token, ..whole }
            }
        })
    }
}
