//! The service that each tenant has had from a pool, by which a full fleet is divided.
//!
//! A request is charged its prompt and a usual answer when it is sent, and the charge is put right when it ends. While
//! nobody waits, service is free.

use std::collections::HashMap;
use std::sync::Arc;

use crate::clock::Seconds;

/// A tenant whose requests are all in flight can make up for what others were served in one or two such spans, since its
/// next requests may only be waiting for those to end.
const MEMORY: Seconds = 5.0;
/// The service that a tenant can make up for, having been passed over while its targets were busy.
const MAX_CREDIT_TOKENS: f64 = 1e6;
const OUTPUT_GAIN: f64 = 0.1;

#[derive(Default)]
pub struct Tenants {
    accounts: HashMap<Arc<str>, Account, foldhash::fast::RandomState>,
    /// The accounts that have a request in flight or waiting.
    active: usize,
    /// All their waiting requests.
    waiting: usize,
    /// The most that any tenant had been served when it was served again.
    virtual_time: f64,
    /// The virtual time at the last two marks, and the time of the later one.
    marks: [f64; 2],
    marked_at: Seconds,
    /// The mean length of recent answers, whoever they were for.
    usual_output: Option<f64>,
}

#[derive(Default)]
struct Account {
    inflight: u32,
    waiting: u32,
    share: Option<f64>,
    /// The tokens that it has been served, divided by its share.
    served: f64,
    usual_output: Option<f64>,
}

/// The tokens of one request, as far as they are known.
#[derive(Clone, Copy)]
pub struct Charge {
    pub prompt: f64,
    pub output: f64,
}

impl Account {
    fn is_active(&self) -> bool {
        self.inflight + self.waiting > 0
    }

    fn add(&mut self, tokens: f64) {
        self.served += tokens / self.share.unwrap_or(1.0);
    }
}

impl Tenants {
    pub fn inflight(&self, tenant: &str) -> u32 {
        self.accounts.get(tenant).map_or(0, |account| account.inflight)
    }

    /// The tokens that a tenant has been served, divided by its share.
    pub fn served(&self, tenant: &str) -> f64 {
        self.accounts.get(tenant).map_or(0.0, |account| account.served)
    }

    /// Whether some other tenant has a request in flight or waiting.
    pub fn has_rivals(&self, tenant: &str) -> bool {
        self.active > usize::from(self.accounts.get(tenant).is_some_and(Account::is_active))
    }

    pub fn usual_output(&self) -> Option<f64> {
        self.usual_output
    }

    /// Tenants that are not named have a share of 1.
    pub fn set_shares(&mut self, shares: &HashMap<String, f64>) {
        for account in self.accounts.values_mut() {
            account.share = None;
        }
        for (tenant, share) in shares {
            self.set_share(&tenant.as_str().into(), *share);
        }
    }

    pub fn set_share(&mut self, tenant: &Arc<str>, share: f64) {
        self.accounts.entry(tenant.clone()).or_default().share = Some(share);
    }

    pub fn begin_wait(&mut self, tenant: &Arc<str>, now: Seconds) {
        self.activate(tenant, now).waiting += 1;
        self.waiting += 1;
    }

    pub fn end_wait(&mut self, tenant: &str) {
        let Some(account) = self.accounts.get_mut(tenant) else { return };
        account.waiting -= 1;
        self.waiting -= 1;
        self.active -= usize::from(!account.is_active());
    }

    /// Charges a request that is being sent, if any are waiting.
    pub fn open(&mut self, tenant: &Arc<str>, prompt: u32, now: Seconds) -> Option<Charge> {
        let is_free = self.waiting == 0;
        let account = self.activate(tenant, now);
        account.inflight += 1;
        if is_free {
            return None;
        }
        let start = account.served;
        let charge = Charge { prompt: prompt.into(), output: account.usual_output.unwrap_or(0.0) };
        account.add(charge.prompt + charge.output);
        self.virtual_time = self.virtual_time.max(start);
        Some(charge)
    }

    /// `undercharged` is the tokens that the request was served, less those that it was charged.
    pub fn close(&mut self, tenant: &str, undercharged: f64) {
        let Some(account) = self.accounts.get_mut(tenant) else { return };
        account.add(undercharged);
        account.inflight -= 1;
        self.active -= usize::from(!account.is_active());
    }

    pub fn saw_output(&mut self, tenant: Option<&str>, tokens: f64) {
        let own = tenant.and_then(|tenant| self.accounts.get_mut(tenant)).map(|account| &mut account.usual_output);
        for usual in own.into_iter().chain([&mut self.usual_output]) {
            *usual = Some(usual.map_or(tokens, |usual| usual + OUTPUT_GAIN * (tokens - usual)));
        }
    }

    /// The account of a tenant that is about to have one more request, without the credit that it has let lapse.
    fn activate(&mut self, tenant: &Arc<str>, now: Seconds) -> &mut Account {
        let since_mark = now - self.marked_at;
        if since_mark > MEMORY {
            self.marks = [if since_mark > 2.0 * MEMORY { self.virtual_time } else { self.marks[1] }, self.virtual_time];
            self.marked_at = now;
        }
        let account = self.accounts.entry(tenant.clone()).or_default();
        let least = match (account.waiting, account.inflight) {
            (0, 0) => self.virtual_time,
            (0, _) => self.marks[0],
            _ => self.virtual_time - MAX_CREDIT_TOKENS,
        };
        account.served = account.served.max(least);
        self.active += usize::from(!account.is_active());
        account
    }
}
