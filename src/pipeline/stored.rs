//! Which worker holds each response of the Responses API, and for which tenant. The engines check neither.

use std::sync::Arc;

use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use pingora::http::RequestHeader;

use super::{Context, Proxy, headers};
use crate::control::ServedPool;
use crate::error::{Refusal, excerpt};
use crate::fleet::{Status, Worker};
use crate::request::route::is_response_id;

/// Workers that are asked at once for an id that we do not know.
const ASKED_AT_ONCE: usize = 32;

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
    /// For a response that this request has made.
    pub fn remember(&self, id: String, context: &Context) {
        if let (Some(pool), Some(target)) = (&context.record.pool, &context.record.target) {
            self.insert(id, &pool.name, &target.worker, context);
        }
    }

    fn insert(&self, id: String, pool: &Arc<str>, worker: &Worker, context: &Context) -> Holder {
        let holder = Holder { tenant: context.record.tenant.clone(), pool: pool.clone(), worker: worker.url().into() };
        let mut table = self.0.lock();
        // An id never changes hands.
        let holder = table.get_or_insert(id, || holder).clone();
        while table.len() > context.settings.config.limits.sessions.get() {
            table.pop_lru();
        }
        holder
    }
}

impl Proxy {
    /// An id from before an upgrade or from another gateway is looked for, unless there are tenants to keep apart.
    pub(super) async fn holder_of(
        &self,
        id: &str,
        head: &RequestHeader,
        context: &Context,
    ) -> Result<Option<Holder>, Refusal> {
        let tenant = &context.record.tenant;
        let known = self.stored.0.lock().get(id).filter(|holder| holder.tenant == *tenant).cloned();
        match known {
            None if tenant.is_some() => Err(not_found(id)),
            None if is_response_id(id) => Ok(self.ask_around(id, head, context).await),
            known => Ok(known),
        }
    }

    async fn ask_around(&self, id: &str, head: &RequestHeader, context: &Context) -> Option<Holder> {
        let (snapshot, path) = (self.gateway.snapshot.load_full(), format!("/v1/responses/{id}"));
        let mut questions = Vec::new();
        for served in &snapshot.pools {
            let up = served.pool.workers.iter().filter(|worker| worker.status == Status::Up);
            questions.extend(up.map(|worker| ask(served, worker, &path, head, context)));
        }
        let mut answers = stream::iter(questions).buffer_unordered(ASKED_AT_ONCE);
        loop {
            if let Some((served, worker)) = answers.next().await? {
                return Some(self.stored.insert(id.into(), &served.pool.name, worker, context));
            }
        }
    }
}

/// Gives the worker back if it has the response.
async fn ask<'a>(
    served: &'a ServedPool,
    worker: &'a Worker,
    path: &str,
    head: &RequestHeader,
    context: &Context,
) -> Option<(&'a ServedPool, &'a Worker)> {
    let mut question = worker.endpoint.head("GET", path);
    headers::for_worker(&head.headers, context, served.key.as_deref(), headers::appending_to(&mut question));
    let parts = [&question[..], b"\r\n"];
    let reply = tokio::time::timeout(served.dialer.timeout, worker.endpoint.send(&served.dialer, &parts)).await;
    reply.ok()?.ok()?.status.is_success().then_some((served, worker))
}

pub fn not_found(id: &str) -> Refusal {
    Refusal::not_found("response_not_found", format!("There is no response `{}`.", excerpt(id)))
}
