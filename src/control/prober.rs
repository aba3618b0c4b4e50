//! Fetches a worker's pages for `engine`'s probes, and tests whether its host can be reached at all.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::client::ControlRequest;
use super::snapshot::ServedPool;
use crate::clock::{self, Seconds};
use crate::config::WorkerUrl;
use crate::engine::openai::models::{BARE_PATH, ModelList};
use crate::engine::pages::{Page, Pages, ProbeError};
use crate::upstream::{self, Dialer, Endpoint};

const MAX_ANSWER: usize = 16 << 20;

#[derive(Clone)]
pub struct Prober {
    endpoint: Arc<Endpoint>,
    dialer: Dialer,
    key: Option<Arc<str>>,
    timeout: Duration,
    /// Whether a 429 is a page like any other, rather than an error.
    is_lenient: bool,
    answers: Arc<Mutex<Answers>>,
}

/// What a prober and its copies have seen of the worker's answers.
#[derive(Clone, Copy, Default)]
pub struct Answers {
    pub latest: Option<Seconds>,
    pub slowest: Duration,
}

impl Prober {
    pub fn new(endpoint: &Arc<Endpoint>, served: &ServedPool, timeout: Duration) -> Self {
        Self::with(endpoint.clone(), served.dialer.clone(), served.key.clone(), timeout)
    }

    pub fn with(endpoint: Arc<Endpoint>, dialer: Dialer, key: Option<Arc<str>>, timeout: Duration) -> Self {
        Self { endpoint, dialer, key, timeout, is_lenient: false, answers: Arc::default() }
    }

    pub fn lenient(&self, is_lenient: bool) -> Self {
        Self { is_lenient, ..self.clone() }
    }

    /// A prober for another port of the worker's host, which gets plain HTTP and no key.
    pub fn at_port(&self, port: u16) -> Self {
        Self { endpoint: Endpoint::new(self.endpoint.url.plain_at_port(port)), key: None, ..self.clone() }
    }

    /// A prober with a timeout of its own, whose answers are not counted with this one's.
    pub fn apart(&self, timeout: Duration) -> Self {
        Self { timeout, answers: Arc::default(), ..self.clone() }
    }

    /// The worker's addresses, or none if the resolver fails.
    pub async fn addresses(&self) -> Vec<SocketAddr> {
        let url = &self.endpoint.url;
        let lookup = tokio::net::lookup_host((url.host().trim_matches(['[', ']']), url.port()));
        match timeout(self.dialer.timeout, lookup).await {
            Ok(Ok(addresses)) => addresses.collect(),
            _ => Vec::new(),
        }
    }

    /// Fetches the worker's models, and learns from where they are whether its URL's path stands in for `/v1`.
    pub async fn find_models(&self) -> Result<ModelList, ProbeError> {
        let list = ModelList::fetch(self).await?;
        if list.page.status != StatusCode::NOT_FOUND || self.endpoint.url.prefix().is_empty() {
            return Ok(list);
        }
        if self.endpoint.replaces_v1.swap(false, Ordering::Relaxed) {
            return ModelList::fetch(self).await;
        }
        match ModelList::fetch_from(self, BARE_PATH).await {
            Ok(bare) if bare.cards.is_some() || bare.is_withheld() => {
                self.endpoint.replaces_v1.store(true, Ordering::Relaxed);
                Ok(bare)
            }
            _ => Ok(list),
        }
    }

    pub fn answers(&self) -> Answers {
        *self.answers.lock()
    }

    /// Opens a connection and closes it, which a host does even for a server that is too busy to answer. It fails with
    /// `Refused` or `Unreachable`, and only if that holds for every address of the worker.
    pub async fn test_connection(&self) -> Result<(), ProbeError> {
        let addresses = self.addresses().await;
        let attempts: Vec<_> = addresses.into_iter().map(|address| Box::pin(TcpStream::connect(address))).collect();
        // A resolver that fails says nothing of the worker.
        if attempts.is_empty() {
            return Ok(());
        }
        // By default this leaves time for a lost packet to be sent again.
        match timeout(self.dialer.timeout / 2, futures::future::select_ok(attempts)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => match error.kind() {
                ErrorKind::ConnectionRefused => Err(ProbeError::Refused),
                ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Err(ProbeError::Unreachable("no route")),
                _ => Ok(()),
            },
            Err(_) => Err(ProbeError::Unreachable("timed out")),
        }
    }

    async fn exchange(&self, path: &str) -> Result<Page, upstream::Error> {
        let mut reply =
            ControlRequest::get(path).bearer(self.key.as_deref()).send(&self.endpoint, &self.dialer).await?;
        Ok(Page { status: reply.status, body: reply.collect(MAX_ANSWER).await? })
    }
}

impl Pages for Prober {
    fn url(&self) -> &WorkerUrl {
        &self.endpoint.url
    }

    async fn get(&self, path: &str) -> Result<Page, ProbeError> {
        let started = Instant::now();
        let page = match timeout(self.timeout, self.exchange(path)).await {
            Ok(Ok(page)) => page,
            Ok(Err(error)) if error.is_local() => {
                return Err(ProbeError::Local(error.to_string()));
            }
            Ok(Err(error @ upstream::Error::Connect(_))) => return Err(ProbeError::Connect(error.to_string())),
            Ok(Err(error)) => return Err(ProbeError::Broken(error.to_string())),
            Err(_) => return Err(ProbeError::Timeout),
        };
        let answers = &mut *self.answers.lock();
        *answers = Answers { latest: Some(clock::now()), slowest: answers.slowest.max(started.elapsed()) };
        match page.status {
            StatusCode::UNAUTHORIZED if self.key.is_some() => Err(ProbeError::KeyRefused),
            StatusCode::TOO_MANY_REQUESTS if !self.is_lenient => Err(ProbeError::RateLimited),
            StatusCode::NOT_IMPLEMENTED => Ok(page),
            status if status.is_server_error() => Err(ProbeError::NotReady(format!("{path} answered {status}"))),
            _ => Ok(page),
        }
    }
}
