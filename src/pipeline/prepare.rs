//! Turns a body into a `Request`. Whatever changes a request for every attempt belongs here, before it is hashed.

use std::sync::Arc;

use bytes::Bytes;
use pingora::http::RequestHeader;

use super::body::BodyBuffer;
use super::client::Client;
use super::downstream::Downstream;
use super::encoding::Encoding;
use super::exchange::Exchange;
use super::sink::Stop;
use crate::clock;
use crate::control::Settings;
use crate::error::Refusal;
use crate::json::Object;
use crate::policy::HookOutcome;
use crate::request::route::PASSTHROUGH;
use crate::request::{Request, Route};

/// A larger body is scanned and hashed on another thread, where it cannot hold up other clients' tokens.
const INLINE_BYTES: usize = 1 << 20;

impl Exchange {
    /// Reads the body and scans it once, which extracts the model and the rank that the client named.
    pub async fn prepare(
        &mut self,
        downstream: &mut impl Downstream,
        route: &'static Route,
    ) -> Result<Arc<Request>, Stop> {
        let buffer = BodyBuffer::new(
            &downstream.head().headers,
            self.client.tenant.as_deref(),
            &self.settings.config,
            self.account.summary.started,
        );
        let body = downstream.read_body(buffer).await?;
        self.account.summary.request_bytes = body.len();
        let outcome = parse(route, downstream.head(), body, &self.client, &self.settings).await?;
        self.account.summary.upload = clock::now() - self.account.summary.started;
        Ok(self.obey_hook(outcome)?)
    }

    /// The same for a passthrough, whose body is not read.
    pub(super) async fn prepare_unread(&mut self, downstream: &mut impl Downstream) -> Result<Arc<Request>, Refusal> {
        let outcome = parse(&PASSTHROUGH, downstream.head(), Bytes::new(), &self.client, &self.settings).await?;
        self.obey_hook(outcome)
    }
}

/// Makes the request, and runs the hook on it.
async fn parse(
    route: &'static Route,
    head: &RequestHeader,
    mut body: Bytes,
    client: &Client,
    settings: &Arc<Settings>,
) -> Result<HookOutcome, Refusal> {
    let headers = head.headers.clone();
    let path = (route.prompt.is_empty() && settings.hook.is_some()).then(|| head.uri.path().to_owned());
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
    let parse = move |settings: &Settings| {
        let name = tenant.as_ref().map(|tenant| tenant.name.clone());
        let mut request = match route.prompt {
            [] => Request::new(route, headers, Object::default(), name)?,
            _ => Request::parse(route, headers, body, name)?,
        };
        if let Some(tenant) = tenant {
            request.isolate(&tenant.cache_salt);
            request.needs_salt = tenant.needs_salt;
        }
        Ok(settings.run_hook(request, path))
    };
    if !is_large {
        return parse(settings);
    }
    let needs_hashes = settings.policies.values().any(|policy| policy.reads_prompt);
    let settings = settings.clone();
    let parse_and_hash = move || {
        let outcome = parse(&settings)?;
        if needs_hashes {
            outcome.request.prompt();
        }
        // The estimate hashes a body that seems to hold media.
        outcome.request.rough_tokens();
        Ok(outcome)
    };
    tokio::task::spawn_blocking(parse_and_hash).await.map_err(|_| Refusal::stopping())?
}
