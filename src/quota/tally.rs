//! What one process has admitted for one tenant. Tallies are stored and sent, so a change here is a change of format.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::limit::{DAY, Limit, MINUTE, Millis};

pub type TallyId = u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub id: TallyId,
    /// It rises with each change, so that the newer of two copies wins.
    pub revision: u64,
    pub updated: Millis,
    /// The tokens of the requests that ended on the day of `updated`.
    settled: u64,
    /// The tokens that open requests hold.
    reserved: u64,
    /// The last minute, oldest first.
    seconds: VecDeque<Second>,
    /// The sums over `seconds`.
    #[serde(skip)]
    minute: Second,
}

/// The charges within one second. They count until a minute after the last of them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Second {
    last: Millis,
    requests: u64,
    tokens: u64,
}

impl Second {
    fn add(&mut self, other: &Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.tokens = self.tokens.saturating_add(other.tokens);
    }

    fn subtract(&mut self, other: &Self) {
        self.requests = self.requests.saturating_sub(other.requests);
        self.tokens = self.tokens.saturating_sub(other.tokens);
    }

    fn amount(&self, limit: Limit) -> u64 {
        if limit == Limit::RequestsPerMinute { self.requests } else { self.tokens }
    }
}

impl Tally {
    pub(super) fn new(id: TallyId) -> Self {
        Self { id, ..Self::default() }
    }

    /// Whether nothing in it counts any more.
    pub fn is_spent(&self, now: Millis) -> bool {
        self.is_silent(now) && self.updated / DAY != now / DAY
    }

    /// A process with open requests renews its tally, so a silent one has none, or has died.
    fn is_silent(&self, now: Millis) -> bool {
        now >= self.updated.saturating_add(MINUTE)
    }

    /// Restores the sums of a tally that has been read.
    pub(super) fn recount(&mut self) {
        self.minute = Second::default();
        for second in &self.seconds {
            self.minute.add(second);
        }
    }

    /// Drops what is over a minute old, and what a clock that has been set back leaves far ahead.
    pub(super) fn expire(&mut self, now: Millis) {
        while let Some(old) = self.seconds.pop_front_if(|second| second.last <= now.saturating_sub(MINUTE)) {
            self.minute.subtract(&old);
        }
        while let Some(ahead) = self.seconds.pop_back_if(|second| second.last > now + MINUTE) {
            self.minute.subtract(&ahead);
        }
    }

    /// To be called after `expire`.
    pub(super) fn used(&self, limit: Limit, now: Millis) -> u64 {
        match limit {
            Limit::TokensPerDay => self.settled(now).saturating_add(self.reserved(now)),
            _ => self.minute.amount(limit),
        }
    }

    pub(super) fn settled(&self, now: Millis) -> u64 {
        if self.updated / DAY == now / DAY { self.settled } else { 0 }
    }

    pub(super) fn reserved(&self, now: Millis) -> u64 {
        if self.is_silent(now) { 0 } else { self.reserved }
    }

    /// When each charge against a minute's limit was made, and its amount, oldest first.
    pub(super) fn charges(&self, limit: Limit) -> impl DoubleEndedIterator<Item = (Millis, u64)> {
        self.seconds.iter().map(move |second| (second.last, second.amount(limit))).filter(|(_, amount)| *amount > 0)
    }

    /// Shows that the process lives, and that its reservations stand.
    pub(super) fn renew(&mut self, now: Millis) {
        if self.reserved > 0 && now.abs_diff(self.updated) >= MINUTE / 6 {
            self.touch(now);
        }
    }

    /// Counts a request and holds its tokens. It gives the moment by which `release` finds the charge.
    pub(super) fn reserve(&mut self, tokens: u64, now: Millis) -> Millis {
        self.touch(now);
        self.reserved += tokens;
        self.charge(Second { last: now, requests: 1, tokens })
    }

    /// Takes back `requests`, and replaces the tokens that were reserved at `charged` with those that were `used`.
    pub(super) fn release(&mut self, charged: Millis, requests: u64, reserved: u64, used: u64, now: Millis) {
        self.touch(now);
        self.reserved -= reserved;
        self.settled = self.settled.saturating_add(used);
        // A refund goes to the second that was charged, or it would free tokens that other requests have used since.
        if let Some(second) = self.seconds.iter_mut().rfind(|second| second.last / 1000 == charged / 1000) {
            let refund = Second { last: charged, requests, tokens: reserved.saturating_sub(used) };
            second.subtract(&refund);
            self.minute.subtract(&refund);
        }
        if used > reserved {
            self.charge(Second { last: now, requests: 0, tokens: used - reserved });
        }
    }

    fn charge(&mut self, charge: Second) -> Millis {
        self.minute.add(&charge);
        match self.seconds.back_mut() {
            Some(latest) if latest.last / 1000 >= charge.last / 1000 => {
                latest.add(&charge);
                latest.last = latest.last.max(charge.last);
                latest.last
            }
            _ => {
                self.seconds.push_back(charge);
                charge.last
            }
        }
    }

    fn touch(&mut self, now: Millis) {
        self.settled = self.settled(now);
        self.updated = now;
        self.revision += 1;
    }
}
