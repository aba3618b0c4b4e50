//! Tenants' limits on requests and tokens. A request reserves what it may use, and settles for what it did use.
//!
//! Each process adds only to its own `Tally`, and holds a limit against the sum of all the tallies that it knows. So
//! tallies can arrive by the store, a file and an upgrade's socket, in any order and more than once.

#[deny(clippy::disallowed_methods)]
mod cost;
#[deny(clippy::disallowed_methods)]
mod ledger;
#[deny(clippy::disallowed_methods)]
mod limit;
#[deny(clippy::disallowed_methods)]
mod tally;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

pub use cost::Cost;
pub use ledger::{Ledger, Reservation};
pub use limit::{Allowance, Exceeded, Limit, Millis, Standing};
pub use tally::{Tally, TallyId};

/// One tenant's counts, which outlive a reload.
pub struct Quota {
    pub tenant: Arc<str>,
    pub ledger: Mutex<Ledger>,
}

impl Quota {
    pub fn new(tenant: &str) -> Self {
        Self { tenant: tenant.into(), ledger: Ledger::new(fastrand::u64(..)).into() }
    }
}

/// Limits go by the wall clock, since it is the only one that processes share.
pub fn now() -> Millis {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as Millis
}
