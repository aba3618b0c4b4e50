//! Turns a body into a `Request`. Whatever changes a request for every attempt belongs here, before it is hashed.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::body::BodyBuffer;
use super::client::Client;
use super::downstream::Downstream;
use super::encoding::Encoding;
use super::exchange::Exchange;
use super::sink::Stop;
use crate::control::Settings;
use crate::error::Refusal;
use crate::json::Object;
use crate::request::{Request, Route};

/// A larger body is scanned and hashed on another thread, where it cannot hold up other clients' tokens.
const INLINE_BYTES: usize = 1 << 20;

impl Exchange {
    /// Reads the body and scans it once, which extracts the model and the rank that the client named.
    pub async fn prepare(&self, downstream: &mut impl Downstream, route: &'static Route) -> Result<Arc<Request>, Stop> {
        let buffer = BodyBuffer::new(
            &downstream.head().headers,
            self.client.tenant.as_deref(),
            &self.settings.config,
            self.account.summary.started,
        );
        let body = downstream.read_body(buffer).await?;
        let headers = downstream.head().headers.clone();
        Ok(parse(route, headers, body, &self.client, &self.settings).await?.into())
    }
}

pub async fn parse(
    route: &'static Route,
    headers: HeaderMap,
    mut body: Bytes,
    client: &Client,
    settings: &Arc<Settings>,
) -> Result<Request, Refusal> {
    if !route.prompt.is_empty()
        && let Some(encoding) = Encoding::of(&headers)?
    {
        let tenant = client.tenant.clone();
        let settings = settings.clone();
        let decode = move || encoding.decode(&body, tenant.as_deref(), &settings.config);
        body = tokio::task::spawn_blocking(decode).await.map_err(|_| Refusal::stopping())??;
    }
    let is_large = body.len() > INLINE_BYTES;
    let tenant = client.tenant.clone();
    let parse = move || {
        let name = tenant.as_ref().map(|tenant| tenant.name.clone());
        let mut request = match route.prompt {
            [] => Request::new(route, headers, Object::default(), name)?,
            _ => Request::parse(route, headers, body, name)?,
        };
        if let Some(tenant) = tenant {
            request.isolate(&tenant.cache_salt);
            request.needs_salt = tenant.needs_salt;
        }
        Ok(request)
    };
    if !is_large {
        return parse();
    }
    let needs_hashes = settings.policies.values().any(|policy| policy.reads_prompt);
    let parse_and_hash = move || {
        let request = parse()?;
        if needs_hashes {
            request.prompt();
        }
        // The estimate hashes a body that seems to hold media.
        request.rough_tokens();
        Ok(request)
    };
    tokio::task::spawn_blocking(parse_and_hash).await.map_err(|_| Refusal::stopping())?
}
