//! Which worker holds each response of the Responses API, and for which tenant. The engines check neither.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::Context;
use crate::error::{Refusal, excerpt};

#[derive(Clone)]
pub struct Holder {
    tenant: Option<Arc<str>>,
    pub pool: Arc<str>,
    pub worker: Arc<str>,
}

pub struct Responses(Mutex<LruCache<String, Holder>>);

impl Default for Responses {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl Responses {
    pub fn remember(&self, id: String, context: &Context) {
        let record = &context.record;
        let (Some(pool), Some(target)) = (&record.pool, &record.target) else { return };
        let holder =
            Holder { tenant: record.tenant.clone(), pool: pool.name.clone(), worker: target.worker.url().into() };
        let mut table = self.0.lock();
        // An id never changes hands.
        table.get_or_insert(id, || holder);
        while table.len() > context.settings.config.limits.sessions.get() {
            table.pop_lru();
        }
    }

    /// With no tenants to keep apart, an id that we do not know may be looked for among the workers.
    pub fn find(&self, id: &str, tenant: &Option<Arc<str>>) -> Result<Option<Holder>, Refusal> {
        match self.0.lock().get(id).filter(|holder| holder.tenant == *tenant) {
            None if tenant.is_some() => Err(not_found(id)),
            holder => Ok(holder.cloned()),
        }
    }
}

pub fn not_found(id: &str) -> Refusal {
    Refusal::not_found("response_not_found", format!("There is no response `{}`.", excerpt(id)))
}
