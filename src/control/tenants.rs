//! The tenants, with what each may do and what it is using.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use crate::config::{Config, ConfigError, Files};
use crate::error::Refusal;
use crate::quota::{self, Allowance, Cost, Quota};
use crate::request::{Request, salt};

pub struct Tenant {
    pub name: Arc<str>,
    /// The names of the models that it may use, unless it may use all.
    pub models: Option<Vec<String>>,
    pub trusted: bool,
    pub max_concurrent: Option<usize>,
    pub allowance: Allowance,
    /// Its open requests, a count that outlives a reload.
    pub open: Arc<AtomicUsize>,
    /// The bytes of its bodies in memory, which likewise do.
    pub buffered: Arc<AtomicUsize>,
    /// What it has used of its allowance, which likewise does.
    pub quota: Arc<Quota>,
    pub cache_salt: Arc<str>,
    /// Whether some other tenant has another salt.
    pub needs_salt: bool,
}

/// A tenant's limits and its use of them, for operators.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: Arc<str>,
    /// At this gateway.
    pub open_requests: usize,
    pub max_concurrent: Option<usize>,
    /// Only those that are set.
    pub limits: Vec<LimitStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitStatus {
    /// Its key in the config, such as `tokens_per_day`.
    pub name: String,
    pub limit: u64,
    /// At all gateways together, with what open requests have reserved.
    pub used: u64,
    /// How long it takes until none of `used` counts any more.
    pub reset_seconds: u64,
}

impl fmt::Display for TenantStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "tenant {}: {} open", self.name, self.open_requests)?;
        if let Some(most) = self.max_concurrent {
            write!(f, " of {most}")?;
        }
        self.limits.iter().try_for_each(|it| write!(f, "; {} of {} {}", it.used, it.limit, it.name.replace('_', " ")))
    }
}

impl Tenant {
    /// The refusal that its limits would give a request now.
    pub fn would_refuse(&self, request: &Request) -> Option<Refusal> {
        let cost = Cost::of(request);
        if let Err(refusal) = cost.check_size(&self.allowance) {
            return Some(refusal);
        }
        let ledger = &mut *self.quota.ledger.lock();
        let reserved = ledger.reserve(&self.allowance, &cost, quota::now());
        reserved.map(|reservation| ledger.cancel(reservation, quota::now())).err().map(Refusal::from)
    }

    pub fn status(&self) -> TenantStatus {
        let standings = self.quota.ledger.lock().standings(&self.allowance, quota::now());
        let limits = standings.into_iter().flatten().map(|standing| LimitStatus {
            name: standing.limit.name().into(),
            limit: standing.allowed,
            used: standing.used,
            reset_seconds: standing.reset.div_ceil(1000),
        });
        TenantStatus {
            name: self.name.clone(),
            open_requests: self.open.load(Ordering::Relaxed),
            max_concurrent: self.max_concurrent,
            limits: limits.collect(),
        }
    }
}

/// Reads each tenant's keys. The counts of those `running` carry over.
pub(super) fn by_key(
    config: &Config,
    files: &mut Files,
    running: Option<&HashMap<String, Arc<Tenant>>>,
) -> Result<HashMap<String, Arc<Tenant>>, ConfigError> {
    let former: HashMap<_, _> = running.iter().flat_map(|r| r.values()).map(|t| (&*t.name, t)).collect();
    if config.tenants.is_empty() && !former.is_empty() {
        return Err(ConfigError::new(
            &["tenants"],
            "every client key is gone, which would let anyone in; that takes a restart",
        ));
    }
    let needs_salt = config.separates_caches();
    let mut by_key = HashMap::new();
    for (name, stated) in &config.tenants {
        let config_error = |error| ConfigError::new(&["tenants", name, "keys"], error);
        let former = former.get(name.as_str());
        let tenant = Tenant {
            name: name.as_str().into(),
            models: stated.models.clone(),
            trusted: stated.trusted,
            max_concurrent: stated.max_concurrent,
            allowance: Allowance {
                requests_per_minute: stated.requests_per_minute,
                tokens_per_minute: stated.tokens_per_minute,
                tokens_per_day: stated.tokens_per_day,
            },
            open: former.map(|former| former.open.clone()).unwrap_or_default(),
            buffered: former.map(|former| former.buffered.clone()).unwrap_or_default(),
            quota: former.map_or_else(|| Quota::new(name).into(), |former| former.quota.clone()),
            cache_salt: salt::of_tenant(name, stated.cache_group.as_deref()),
            needs_salt,
        };
        let (tenant, keys) = (Arc::new(tenant), stated.keys.read(files).map_err(config_error)?);
        if keys.is_empty() {
            return Err(config_error("a tenant needs a key".into()));
        }
        for key in keys {
            if let Some(other) = by_key.insert(key, tenant.clone()).filter(|other| other.name != tenant.name) {
                return Err(config_error(format!("one of these keys also belongs to `{}`", other.name)));
            }
        }
    }
    Ok(by_key)
}
