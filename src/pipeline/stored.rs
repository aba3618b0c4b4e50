//! Which worker holds each response of the Responses API, and for which tenant. The engines check neither.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use super::client::Client;
use super::headers;
use crate::clock::{self, Seconds};
use crate::config::Limits;
use crate::control::{Gateway, ServedPool, Snapshot};
use crate::error::{Refusal, excerpt};
use crate::fleet::{Status, Worker};
use crate::observe::Summary;
use crate::request::Request;
use crate::request::route::is_response_id;
use crate::throttle::throttled;

/// Workers that are asked at once for an id that we do not know.
const ASKED_AT_ONCE: usize = 32;
/// How long the workers are not asked again for an id that none of them had.
const MISSES_LAST: Seconds = 10.0;
const MAX_MISSES: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// News that a slow store or process has yet to take.
const MAX_UNSENT: usize = 16_384;
/// A client may come here sooner than the news of its response does, so a miss is looked up again for a moment.
const NEWS_WITHIN: Seconds = 0.25;
const NEWS_POLL: Duration = Duration::from_millis(5);

pub static STORED_RESPONSES: LazyLock<StoredResponses> = LazyLock::new(StoredResponses::default);

/// Other processes, which may be of another release, get it as a line of JSON: `[id, holder]`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    tenant: Option<Arc<str>>,
    pub pool: Arc<str>,
    pub worker: Arc<str>,
    /// The name that its client asked for, and the worker's own if that was a public name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
    /// Whether it runs in the background, and no request has seen its usage yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_uncounted: bool,
}

pub struct StoredResponses {
    table: Mutex<Table>,
    /// When each question last went unanswered, by its hash.
    misses: Mutex<LruCache<u64, Seconds>>,
    hasher: RandomState,
    /// A line for each response that a tenant stores through this process.
    news: broadcast::Sender<Bytes>,
}

#[derive(Default)]
struct Table {
    holders: HashMap<Arc<str>, Holder>,
    /// Each tenant's ids, in order of use.
    by_tenant: HashMap<Option<Arc<str>>, LruCache<Arc<str>, ()>>,
}

impl Default for StoredResponses {
    fn default() -> Self {
        Self {
            table: Mutex::default(),
            misses: Mutex::new(LruCache::new(MAX_MISSES)),
            hasher: RandomState::new(),
            news: broadcast::Sender::new(MAX_UNSENT),
        }
    }
}

impl StoredResponses {
    /// Remembers a response that the request of this summary has made.
    pub fn remember(&self, id: &str, summary: &Summary, is_uncounted: bool, limits: &Limits) {
        if let (Some(pool), Some(target)) = (&summary.pool, &summary.target) {
            let holder = Holder {
                tenant: summary.tenant.clone(),
                pool: pool.clone(),
                worker: target.url.clone(),
                name: summary.model.clone(),
                is_uncounted,
                model: summary.worker_model.clone(),
            };
            if holder.tenant.is_some() && self.is_shared() {
                _ = self.news.send(line(id, &holder).into());
            }
            self.table.lock().insert(id, holder, limits);
        }
    }

    /// Returns false if the response has been counted before.
    pub fn mark_counted(&self, id: &str) -> bool {
        self.table.lock().holders.get_mut(id).is_none_or(|holder| std::mem::take(&mut holder.is_uncounted))
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Bytes> {
        self.news.subscribe()
    }

    fn is_shared(&self) -> bool {
        self.news.receiver_count() > 0
    }

    /// A line for each response, each tenant's oldest first.
    pub fn export(&self) -> Vec<u8> {
        let copy = {
            let table = self.table.lock();
            let ids = table.by_tenant.values().flat_map(|ids| ids.iter().rev());
            Vec::from_iter(ids.map(|(id, ())| (id.clone(), table.holders[id].clone())))
        };
        copy.iter().flat_map(|(id, holder)| line(id, holder)).collect()
    }

    /// Takes in another process's line.
    pub fn import(&self, line: &[u8], gateway: &Gateway) {
        match serde_json::from_slice::<(String, Holder)>(line) {
            Ok((id, holder)) => self.table.lock().insert(&id, holder, &gateway.snapshot.load().settings.config.limits),
            Err(_) => throttled!(warn, "skipping another gateway's record of a stored response: unreadable"),
        }
    }

    /// An unknown id is looked for at the workers, unless there are tenants to keep apart.
    pub async fn holder_of(
        &self,
        id: &str,
        request: &Request,
        client: &Client,
        gateway: &Gateway,
    ) -> Result<Option<Holder>, Refusal> {
        let known = self.table.lock().get(id, &request.tenant);
        match known {
            None if request.tenant.is_some() => {
                self.await_news(id, request).await.map(Some).ok_or_else(|| not_found(id))
            }
            None if is_response_id(id) => Ok(self.look_for(id, request, client, &gateway.snapshot.load_full()).await),
            known => Ok(known),
        }
    }

    async fn await_news(&self, id: &str, request: &Request) -> Option<Holder> {
        let deadline = clock::now() + NEWS_WITHIN;
        while self.is_shared() && clock::now() < deadline {
            tokio::time::sleep(NEWS_POLL).await;
            if let Some(holder) = self.table.lock().get(id, &request.tenant) {
                return Some(holder);
            }
        }
        None
    }

    async fn look_for(&self, id: &str, request: &Request, client: &Client, snapshot: &Snapshot) -> Option<Holder> {
        // A miss with a wrong key must not hide the response from a client with the right one.
        let keys = (request.headers.get(AUTHORIZATION), request.headers.get("x-api-key"));
        let question = self.hasher.hash_one((id, &request.model, keys));
        if self.misses.lock().peek(&question).is_some_and(|at| clock::now() - at < MISSES_LAST) {
            return None;
        }
        let found = ask_around(id, request, client, snapshot).await;
        match &found {
            Some(holder) => self.table.lock().insert(id, holder.clone(), &snapshot.settings.config.limits),
            None => _ = self.misses.lock().put(question, clock::now()),
        }
        found
    }
}

impl Table {
    fn get(&mut self, id: &str, tenant: &Option<Arc<str>>) -> Option<Holder> {
        self.by_tenant.get_mut(tenant)?.get(id)?;
        self.holders.get(id).cloned()
    }

    /// An id never changes hands. Once the table is full, the tenant with the most ids loses its oldest.
    fn insert(&mut self, id: &str, holder: Holder, limits: &Limits) {
        if self.holders.contains_key(id) {
            return;
        }
        let id = Arc::<str>::from(id);
        self.by_tenant.entry(holder.tenant.clone()).or_insert_with(LruCache::unbounded).put(id.clone(), ());
        self.holders.insert(id, holder);
        while self.holders.len() > limits.sessions.get()
            && let Some((oldest, ())) =
                self.by_tenant.values_mut().max_by_key(|ids| ids.len()).and_then(LruCache::pop_lru)
        {
            self.holders.remove(&oldest);
        }
    }
}

/// The client's headers, and so its key, go only to the pool that the request would go to anyway. A request that names
/// no model may be for any pool, so the others are asked too, with no more than their own keys.
async fn ask_around(id: &str, request: &Request, client: &Client, snapshot: &Snapshot) -> Option<Holder> {
    let public = request.model.as_deref().and_then(|name| snapshot.public(name));
    let own_pool = snapshot.pool_for(request.model.as_deref()).ok().filter(|_| public.is_none());
    let no_headers = HeaderMap::new();
    let mut questions = Vec::new();
    for served in snapshot.own_pools() {
        let place = public.and_then(|public| public.destinations().find(|place| place.pool == served.pool.name));
        let sent = match own_pool {
            _ if public.zip(place).is_some_and(|(public, place)| !public.is_fallback(&place.pool)) => &request.headers,
            Some(own) if Arc::ptr_eq(own, served) => &request.headers,
            _ if request.model.is_none() || place.is_some() => &no_headers,
            _ => continue,
        };
        let up = served.pool.workers.iter().filter(|worker| worker.status == Status::Up);
        questions.extend(up.map(|worker| ask(served, worker, id, sent, client)));
    }
    let mut answers = stream::iter(questions).buffer_unordered(ASKED_AT_ONCE);
    loop {
        if let Some(holder) = answers.next().await? {
            return Some(holder);
        }
    }
}

/// Names the worker as the holder if it has the response.
async fn ask(served: &ServedPool, worker: &Worker, id: &str, sent: &HeaderMap, client: &Client) -> Option<Holder> {
    let mut question = worker.endpoint.head("GET", &format!("/v1/responses/{id}"));
    headers::for_worker(sent, client, served.key.as_deref(), None, headers::appending_to(&mut question));
    let parts = [&question[..], b"\r\n"];
    let reply = tokio::time::timeout(served.dialer.timeout, worker.endpoint.send(&served.dialer, &parts)).await;
    let holder = || Holder {
        tenant: None,
        pool: served.pool.name.clone(),
        worker: worker.endpoint.name.clone(),
        name: None,
        is_uncounted: false,
        model: None,
    };
    reply.ok()?.ok()?.status.is_success().then(holder)
}

fn line(id: &str, holder: &Holder) -> Vec<u8> {
    let mut line = serde_json::to_vec(&(id, holder)).expect("plain data serialises");
    line.push(b'\n');
    line
}

pub fn not_found(id: &str) -> Refusal {
    Refusal::not_found("response_not_found", format!("There is no response `{}`.", excerpt(id)))
}
