//! The limits that a tenant can have, and what a client is told of them.

use std::num::NonZeroU64;

use crate::error::{Refusal, Retry};

/// Milliseconds: a length of time, or a moment since the start of 1970 in UTC.
pub type Millis = u64;

pub(super) const MINUTE: Millis = 60_000;
pub(super) const DAY: Millis = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    RequestsPerMinute,
    TokensPerMinute,
    TokensPerDay,
}

impl Limit {
    pub const ALL: [Self; 3] = [Self::RequestsPerMinute, Self::TokensPerMinute, Self::TokensPerDay];

    /// Its key in the config.
    pub fn name(self) -> &'static str {
        match self {
            Self::RequestsPerMinute => "requests_per_minute",
            Self::TokensPerMinute => "tokens_per_minute",
            Self::TokensPerDay => "tokens_per_day",
        }
    }
}

/// The limits that one tenant has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub tokens_per_day: Option<NonZeroU64>,
}

impl Allowance {
    pub fn of(&self, limit: Limit) -> Option<u64> {
        let allowed = match limit {
            Limit::RequestsPerMinute => self.requests_per_minute,
            Limit::TokensPerMinute => self.tokens_per_minute,
            Limit::TokensPerDay => self.tokens_per_day,
        };
        allowed.map(NonZeroU64::get)
    }

    /// Each limit that is set, with its figure.
    pub fn iter(&self) -> impl Iterator<Item = (Limit, u64)> {
        Limit::ALL.into_iter().filter_map(|limit| Some((limit, self.of(limit)?)))
    }

    pub fn is_limited(&self) -> bool {
        self.iter().next().is_some()
    }

    /// The lower of the limits on tokens, which no one request can pass.
    pub fn token_ceiling(&self) -> Option<(Limit, u64)> {
        self.iter().filter(|(limit, _)| *limit != Limit::RequestsPerMinute).min_by_key(|(_, allowed)| *allowed)
    }
}

/// Where a tenant stands against one limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standing {
    pub limit: Limit,
    pub allowed: u64,
    /// This includes what open requests have reserved.
    pub used: u64,
    /// How long it takes until none of `used` counts any more.
    pub reset: Millis,
}

impl Standing {
    pub fn remaining(&self) -> u64 {
        self.allowed.saturating_sub(self.used)
    }
}

/// Why a request does not fit now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exceeded {
    pub standing: Standing,
    pub needed: u64,
    pub wait: Millis,
    /// Whether only open requests are in the way. `wait` is then a guess, since nobody knows when they end.
    pub awaits_settling: bool,
}

impl From<Exceeded> for Refusal {
    fn from(Exceeded { standing, needed, wait, awaits_settling }: Exceeded) -> Self {
        let Standing { limit, allowed, used, .. } = standing;
        let seconds = wait.div_ceil(1000).max(1);
        let advice = match limit {
            _ if awaits_settling => "Open requests hold the rest; try again once they have ended.".into(),
            Limit::TokensPerDay => "The count starts again at 00:00 UTC.".into(),
            _ => format!("Try again in {seconds} s."),
        };
        let name = limit.name();
        let message = format!(
            "This key's tenant has used or reserved {used} of its {allowed} `{name}`, and the request needs {needed}. \
             {advice}"
        );
        let code = if limit == Limit::TokensPerDay { "insufficient_quota" } else { "rate_limit_exceeded" };
        Self { retry: Retry::AfterSeconds(seconds as u32), ..Self::too_many(code, message) }
    }
}
