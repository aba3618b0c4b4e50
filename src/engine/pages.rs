//! What a probe gets from a worker: pages, which its caller fetches.

use std::fmt;

use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;

use crate::config::WorkerUrl;

/// A worker's answers to `GET`.
pub trait Pages: Sync {
    fn url(&self) -> &WorkerUrl;

    /// Fetches one page. A status that means the same on every route, such as 503, is an error.
    fn get(&self, path: &str) -> impl Future<Output = Result<Page, ProbeError>> + Send;
}

pub struct Page {
    pub status: StatusCode,
    pub body: Bytes,
}

impl Page {
    /// The body as JSON. It is null if the route is missing or closed to us, or gives something else.
    pub fn json(&self) -> Value {
        if self.status.is_success() { serde_json::from_slice(&self.body).unwrap_or_default() } else { Value::Null }
    }

    pub fn is_html(&self) -> bool {
        self.body.trim_ascii_start().starts_with(b"<")
    }
}

/// Why a probe has no page.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeError {
    /// The worker says that it cannot serve now, as when it starts, pauses or sleeps.
    NotReady(String),
    /// Something other than an LLM server answers at this address.
    WrongServer(String),
    KeyRefused,
    RateLimited,
    Timeout,
    /// No connection could be made, for the given cause.
    Connect(String),
    /// The exchange broke off, or the answer made no sense.
    Broken(String),
    /// Nothing listens on the worker's port.
    Refused,
    /// The worker's host does not answer at all, which shows in the given way.
    Unreachable(&'static str),
    /// The gateway itself lacks something, such as file descriptors.
    Local(String),
}

impl fmt::Display for ProbeError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotReady(cause) | Self::Connect(cause) | Self::Broken(cause) | Self::Local(cause) => {
                f.write_str(cause)
            }
            Self::WrongServer(evidence) => write!(f, "it is not an LLM server: {evidence}"),
            Self::KeyRefused => f.write_str("it refuses the pool's `api_key`"),
            Self::RateLimited => f.write_str("it answers 429 Too Many Requests"),
            Self::Timeout => f.write_str("no answer in time"),
            Self::Refused => f.write_str("cannot connect: connection refused"),
            Self::Unreachable(cause) => write!(f, "cannot connect: {cause}, so its host is out of reach"),
        }
    }
}

impl std::error::Error for ProbeError {}

/// The route that each check asks, with the status that it gives while the same server is well.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HealthRoute {
    pub path: &'static str,
    pub status: StatusCode,
}

impl HealthRoute {
    /// Finds the first of `paths` that the worker has as a health route.
    pub async fn find(pages: &impl Pages, paths: &[&'static str]) -> Result<Option<Self>, ProbeError> {
        for path in paths {
            match pages.get(path).await {
                Ok(page) if page.status.is_success() && !page.is_html() => {
                    return Ok(Some(Self { path, status: page.status }));
                }
                Ok(Page { status: StatusCode::TOO_MANY_REQUESTS, .. }) | Err(ProbeError::RateLimited) => {
                    return Ok(Some(Self { path, status: StatusCode::OK }));
                }
                // A hosted API may refuse a good key on every route that it lacks.
                Ok(_) | Err(ProbeError::KeyRefused) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Whether the route answers as it did. If it does not, another server may have taken the address.
    pub async fn is_unchanged(&self, pages: &impl Pages) -> Result<bool, ProbeError> {
        match pages.get(self.path).await {
            Ok(page) => Ok(page.status == self.status && !(page.status.is_success() && page.is_html())),
            Err(ProbeError::RateLimited) => Ok(true),
            Err(error) => Err(error),
        }
    }
}
