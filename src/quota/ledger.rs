//! All the tallies that a process knows of one tenant, and the decisions that follow from them.

use std::collections::VecDeque;
use std::iter::once;

use super::cost::Cost;
use super::limit::{Allowance, DAY, Exceeded, Limit, MINUTE, Millis, Standing};
use super::tally::{Tally, TallyId};

/// The wait that a client is given when only open requests stand between it and the day's limit.
const SETTLING_WAIT: Millis = 10_000;
/// A request looks at its round long before this many more have passed.
const ROUNDS_KEPT: usize = 64;
/// The usual length of an answer is a mean over about this many.
const ANSWERS_KEPT: u32 = 16;

pub struct Ledger {
    own: Tally,
    /// Those of other gateways, and of this one's former processes.
    others: Vec<Tally>,
    isolation: Option<Isolation>,
    /// The latest, oldest first.
    rounds: VecDeque<Round>,
    /// The mean length of the recent answers that had no `max_tokens`, and how many those are.
    usual_output: f64,
    answers_seen: u32,
}

/// What the others had used of each limit when the store first got a revision of this process's tally.
struct Round {
    revision: u64,
    others: [u64; 3],
}

/// While the store is out of reach, each other gateway is taken to admit as much as this one does.
struct Isolation {
    peers: u64,
    since: Millis,
    settled_before: u64,
}

/// What an open request holds. It must go back to `settle` or `cancel`.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    /// The first revision of the tally that has it.
    revision: u64,
    charged: Millis,
    tokens: u64,
    needed: u64,
    /// How many of its answers have no `max_tokens`.
    unlimited_answers: u64,
    /// This process's own use of each limit before the request.
    own_before: [u64; 3],
}

impl Reservation {
    /// The tokens that are held only because the request set no `max_tokens`.
    pub fn guessed(&self) -> u64 {
        self.tokens.saturating_sub(self.needed)
    }
}

impl Ledger {
    pub fn new(id: TallyId) -> Self {
        Self {
            own: Tally::new(id),
            others: Vec::new(),
            isolation: None,
            rounds: VecDeque::new(),
            usual_output: 0.0,
            answers_seen: 0,
        }
    }

    /// Admits a request if every limit has room for it. Otherwise it names the limit with the longest wait.
    pub fn reserve(&mut self, allowance: &Allowance, cost: &Cost, now: Millis) -> Result<Reservation, Exceeded> {
        self.advance(now);
        let needed = cost.needed();
        let exceeded = allowance.iter().filter_map(|(limit, allowed)| {
            let needed = need(limit, allowed, needed);
            let fits = fits(self.used(limit, now), needed, allowed);
            (!fits).then(|| self.exceeded(limit, allowed, needed, now))
        });
        if let Some(exceeded) = exceeded.max_by_key(|exceeded| exceeded.wait) {
            return Err(exceeded);
        }
        let own_before = Limit::ALL.map(|limit| self.own.used(limit, now));
        let tokens = cost.reserved(self.usual_output as u64);
        let unlimited_answers = if cost.max_tokens.is_none() { cost.answers } else { 0 };
        let charged = self.own.reserve(tokens, now);
        Ok(Reservation { revision: self.own.revision, charged, tokens, needed, unlimited_answers, own_before })
    }

    /// Notes that the store has this `revision` of the process's tally, and that all which it then had is merged.
    pub fn note_round(&mut self, revision: u64, now: Millis) {
        if self.rounds.back().is_some_and(|last| last.revision >= revision) {
            return;
        }
        if self.rounds.len() == ROUNDS_KEPT {
            self.rounds.pop_front();
        }
        self.advance(now);
        self.rounds.push_back(Round { revision, others: Limit::ALL.map(|limit| self.used_by_others(limit, now)) });
    }

    /// Whether a reservation fits beside all that reached the store before it, which puts every gateway's requests
    /// in one order. A later round would not do: two gateways could each give way to the other.
    pub fn confirms(&self, allowance: &Allowance, reservation: &Reservation) -> bool {
        let Some(round) = self.rounds.iter().find(|round| round.revision >= reservation.revision) else { return false };
        allowance.iter().all(|(limit, allowed)| {
            let used = round.others[limit as usize].saturating_add(reservation.own_before[limit as usize]);
            fits(used, need(limit, allowed, reservation.needed), allowed)
        })
    }

    /// Ends a request that has used this many tokens.
    pub fn settle(&mut self, reservation: Reservation, used: u64, now: Millis) {
        if reservation.unlimited_answers > 0 && used > 0 {
            let output = used.saturating_sub(reservation.needed) as f64 / reservation.unlimited_answers as f64;
            self.answers_seen = ANSWERS_KEPT.min(self.answers_seen + 1);
            self.usual_output += (output - self.usual_output) / f64::from(self.answers_seen);
        }
        self.own.release(reservation.charged, 0, reservation.tokens, used, now);
    }

    /// Undoes a reservation, so that not even the request counts.
    pub fn cancel(&mut self, reservation: Reservation, now: Millis) {
        self.own.release(reservation.charged, 1, reservation.tokens, 0, now);
    }

    /// Where the tenant stands against each limit that it has, in the order of `Limit::ALL`.
    pub fn standings(&mut self, allowance: &Allowance, now: Millis) -> [Option<Standing>; 3] {
        self.advance(now);
        Limit::ALL.map(|limit| Some(self.standing(limit, allowance.of(limit)?, now)))
    }

    /// This process's tally, unless nothing in it counts.
    pub fn own(&mut self, now: Millis) -> Option<&Tally> {
        self.advance(now);
        Some(&self.own).filter(|own| !own.is_spent(now))
    }

    /// Every tally that still counts.
    pub fn tallies(&mut self, now: Millis) -> impl Iterator<Item = &Tally> {
        self.advance(now);
        self.all().filter(move |tally| !tally.is_spent(now))
    }

    /// Enters another process's tally, unless a newer copy is known.
    pub fn merge(&mut self, mut tally: Tally) {
        if self.all().any(|known| known.id == tally.id && known.revision >= tally.revision) || tally.id == self.own.id {
            return;
        }
        tally.recount();
        self.others.retain(|known| known.id != tally.id);
        self.others.push(tally);
    }

    /// Notes that `peers` other gateways have not been heard `since` then. It does nothing if that is known.
    pub fn isolate(&mut self, peers: u64, since: Millis) {
        self.isolation.get_or_insert(Isolation { peers, since, settled_before: self.own.settled(since) });
    }

    pub fn rejoin(&mut self) {
        self.isolation = None;
    }

    fn advance(&mut self, now: Millis) {
        self.own.renew(now);
        self.own.expire(now);
        self.others.retain_mut(|tally| {
            tally.expire(now);
            !tally.is_spent(now)
        });
    }

    fn all(&self) -> impl Iterator<Item = &Tally> {
        once(&self.own).chain(&self.others)
    }

    fn used(&self, limit: Limit, now: Millis) -> u64 {
        self.own.used(limit, now).saturating_add(self.used_by_others(limit, now))
    }

    fn used_by_others(&self, limit: Limit, now: Millis) -> u64 {
        let assumed = match (&self.isolation, limit) {
            (None, _) => 0,
            (Some(isolation), Limit::TokensPerDay) => {
                let before = if isolation.since / DAY == now / DAY { isolation.settled_before } else { 0 };
                self.own.used(limit, now).saturating_sub(before).saturating_mul(isolation.peers)
            }
            (Some(_), _) => sum(self.assumed_charges(limit).map(|(_, amount)| amount)),
        };
        sum(self.others.iter().map(|tally| tally.used(limit, now))).saturating_add(assumed)
    }

    /// The charges against a minute's limit that the gateways out of reach are taken to have made.
    fn assumed_charges(&self, limit: Limit) -> impl Iterator<Item = (Millis, u64)> {
        self.isolation.iter().flat_map(move |isolation| {
            let unshared = self.own.charges(limit).filter(|(at, _)| *at >= isolation.since);
            unshared.map(|(at, amount)| (at, amount.saturating_mul(isolation.peers)))
        })
    }

    fn standing(&self, limit: Limit, allowed: u64, now: Millis) -> Standing {
        let reset = if limit == Limit::TokensPerDay {
            DAY - now % DAY
        } else {
            let latest = self.all().filter_map(|tally| tally.charges(limit).next_back()).max();
            latest.map_or(0, |(at, _)| at + MINUTE - now)
        };
        Standing { limit, allowed, used: self.used(limit, now), reset }
    }

    fn exceeded(&self, limit: Limit, allowed: u64, needed: u64, now: Millis) -> Exceeded {
        let standing = self.standing(limit, allowed, now);
        let mut exceeded = Exceeded { standing, needed, wait: standing.reset, awaits_settling: false };
        if limit == Limit::TokensPerDay {
            let reserved = sum(self.all().map(|tally| tally.reserved(now)));
            if fits(standing.used.saturating_sub(reserved), needed, allowed) {
                exceeded.awaits_settling = true;
                exceeded.wait = SETTLING_WAIT;
            }
            return exceeded;
        }
        let mut charges = Vec::from_iter(self.all().flat_map(|tally| tally.charges(limit)));
        charges.extend(self.assumed_charges(limit));
        charges.sort_unstable();
        let mut used = standing.used;
        for (at, amount) in charges {
            used = used.saturating_sub(amount);
            if fits(used, needed, allowed) {
                exceeded.wait = at + MINUTE - now;
                break;
            }
        }
        exceeded
    }
}

/// What a request of this many tokens needs of a limit. An estimate above the whole limit may be wrong, so such a
/// request runs once nothing else counts.
fn need(limit: Limit, allowed: u64, tokens: u64) -> u64 {
    if limit == Limit::RequestsPerMinute { 1 } else { tokens.min(allowed) }
}

fn fits(used: u64, needed: u64, allowed: u64) -> bool {
    needed <= allowed.saturating_sub(used)
}

fn sum(amounts: impl Iterator<Item = u64>) -> u64 {
    amounts.fold(0, u64::saturating_add)
}
