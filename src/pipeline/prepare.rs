//! Turns a body into a `Request`. Whatever changes a request for every attempt belongs here, before it is hashed.

use bytes::Bytes;
use http::HeaderMap;

use super::client::Client;
use crate::control::Settings;
use crate::error::Refusal;
use crate::json::Object;
use crate::request::{Request, Route};

/// A larger body is scanned and hashed on another thread, where it cannot hold up other clients' tokens.
const INLINE_BYTES: usize = 1 << 20;

pub async fn parse(
    route: &'static Route,
    headers: HeaderMap,
    body: Bytes,
    client: &Client,
    settings: &Settings,
) -> Result<Request, Refusal> {
    let tenant = client.tenant_name();
    if route.prompt.is_empty() {
        return Request::new(route, headers, Object::default(), tenant);
    }
    if body.len() <= INLINE_BYTES {
        return Request::parse(route, headers, body, tenant);
    }
    let needs_hashes = settings.policies.values().any(|policy| policy.reads_prompt);
    let parse = move || {
        let request = Request::parse(route, headers, body, tenant)?;
        if needs_hashes {
            request.prompt();
        }
        Ok(request)
    };
    tokio::task::spawn_blocking(parse).await.map_err(|_| Refusal::stopping())?
}
