//! Tallies as one line of JSON, which is both a saved file and a message of an upgrade.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::control::Gateway;
use crate::quota::{self, Tally, TallyId};
use crate::throttle::throttled;

/// It rises whenever `Tally` changes.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub tallies: Vec<(Arc<str>, Tally)>,
}

impl Record {
    pub fn new(tallies: Vec<(Arc<str>, Tally)>) -> Self {
        Self { version: VERSION, tallies }
    }

    pub fn parse(line: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(line)?;
        ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}");
        Ok(serde_json::from_slice(line)?)
    }

    pub fn to_line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("a record holds only names and numbers");
        line.push(b'\n');
        line
    }

    /// Enters each tally in its tenant's ledger.
    pub fn merge_into(self, gateway: &Gateway) {
        let tenants = gateway.tenants_by_name();
        for (name, tally) in self.tallies {
            if let Some(tenant) = tenants.get(&name) {
                tenant.quota.ledger.lock().merge(tally);
            }
        }
    }
}

/// One side of an upgrade's exchange of tallies.
#[derive(Default)]
pub struct Handover {
    /// The revisions that the other process has been sent.
    sent: HashMap<TallyId, u64>,
}

impl Handover {
    /// A line with every tally that has changed since the last call, or nothing. Other processes' tallies are passed
    /// on too, since the process before the old one may still be finishing requests.
    pub fn news(&mut self, gateway: &Gateway) -> Vec<u8> {
        let mut tallies = Vec::new();
        for quota in gateway.limited_quotas() {
            for tally in quota.ledger.lock().tallies(quota::now()) {
                if self.sent.insert(tally.id, tally.revision) != Some(tally.revision) {
                    tallies.push((quota.tenant.clone(), tally.clone()));
                }
            }
        }
        if tallies.is_empty() { Vec::new() } else { Record::new(tallies).to_line() }
    }

    /// Enters a line of the other process's `news`.
    pub fn enter(line: &[u8], gateway: &Gateway) {
        match Record::parse(line) {
            Ok(record) => record.merge_into(gateway),
            Err(error) => throttled!(warn, "tenants' counts were not handed over: {error}"),
        }
    }
}
