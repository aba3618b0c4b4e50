//! Which worker holds each response of the Responses API, and for which tenant. The engines check neither.

use std::sync::Arc;

use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use super::client::Client;
use super::headers;
use crate::config::Limits;
use crate::control::{Gateway, ServedPool};
use crate::error::{Refusal, excerpt};
use crate::fleet::{Status, Worker};
use crate::observe::Summary;
use crate::request::Request;
use crate::request::route::is_response_id;

/// Workers that are asked at once for an id that we do not know.
const ASKED_AT_ONCE: usize = 32;

#[derive(Clone)]
pub struct Holder {
    tenant: Option<Arc<str>>,
    pub pool: Arc<str>,
    pub worker: Arc<str>,
}

pub struct StoredResponses(Mutex<LruCache<String, Holder>>);

impl Default for StoredResponses {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

impl StoredResponses {
    /// Remembers a response that the request of this summary has made.
    pub fn remember(&self, id: String, summary: &Summary, limits: &Limits) {
        if let (Some(pool), Some(target)) = (&summary.pool, &summary.target) {
            self.insert(
                id,
                Holder { tenant: summary.tenant.clone(), pool: pool.clone(), worker: target.url.clone() },
                limits,
            );
        }
    }

    fn insert(&self, id: String, holder: Holder, limits: &Limits) -> Holder {
        let mut table = self.0.lock();
        // An id never changes hands.
        let holder = table.get_or_insert(id, || holder).clone();
        while table.len() > limits.sessions.get() {
            table.pop_lru();
        }
        holder
    }

    /// An id from before an upgrade or from another gateway is looked for, unless there are tenants to keep apart.
    pub async fn holder_of(
        &self,
        id: &str,
        request: &Request,
        client: &Client,
        gateway: &Gateway,
    ) -> Result<Option<Holder>, Refusal> {
        let known = self.0.lock().get(id).filter(|holder| holder.tenant == request.tenant).cloned();
        match known {
            None if request.tenant.is_some() => Err(not_found(id)),
            None if is_response_id(id) => Ok(self.ask_around(id, request, client, gateway).await),
            known => Ok(known),
        }
    }

    async fn ask_around(&self, id: &str, request: &Request, client: &Client, gateway: &Gateway) -> Option<Holder> {
        let snapshot = gateway.snapshot.load_full();
        let mut questions = Vec::new();
        for served in &snapshot.pools {
            let up = served.pool.workers.iter().filter(|worker| worker.status == Status::Up);
            questions.extend(up.map(|worker| ask(served, worker, id, &request.headers, client)));
        }
        let mut answers = stream::iter(questions).buffer_unordered(ASKED_AT_ONCE);
        loop {
            if let Some(holder) = answers.next().await? {
                return Some(self.insert(id.into(), holder, &snapshot.settings.config.limits));
            }
        }
    }
}

/// Names the worker as the holder if it has the response.
async fn ask(
    served: &ServedPool,
    worker: &Worker,
    id: &str,
    sent: &http::HeaderMap,
    client: &Client,
) -> Option<Holder> {
    let mut question = worker.endpoint.head("GET", &format!("/v1/responses/{id}"));
    headers::for_worker(sent, client, served.key.as_deref(), None, headers::appending_to(&mut question));
    let parts = [&question[..], b"\r\n"];
    let reply = tokio::time::timeout(served.dialer.timeout, worker.endpoint.send(&served.dialer, &parts)).await;
    let holder = || Holder { tenant: None, pool: served.pool.name.clone(), worker: worker.endpoint.name.clone() };
    reply.ok()?.ok()?.status.is_success().then(holder)
}

pub fn not_found(id: &str) -> Refusal {
    Refusal::not_found("response_not_found", format!("There is no response `{}`.", excerpt(id)))
}
