//! What is decided from the head alone: the route, the client's key and its limits.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::header::{AUTHORIZATION, CONTENT_ENCODING};
use http::{HeaderMap, Method, StatusCode};
use pingora_proxy::Session;

use super::report::Arrival;
use super::{Context, Proxy, body};
use crate::control::{Settings, Tenant};
use crate::error::{Refusal, excerpt};
use crate::request::Route;
use crate::request::route::PASSTHROUGH;

#[derive(Default)]
pub enum Purpose {
    #[default]
    Health,
    Ready,
    /// All of them, or one.
    Models(Option<String>),
    Inference(&'static Route),
    /// To the pool of this name.
    Passthrough(String),
}

/// Who is asking. It counts against the tenant's limit until released or dropped.
#[derive(Default)]
pub struct Client {
    /// `None` where the gateway has no keys.
    pub tenant: Option<Arc<Tenant>>,
    counted: bool,
}

impl Client {
    pub fn is_trusted(&self) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.trusted)
    }

    pub fn release(&mut self) {
        if let Some(tenant) = self.tenant.as_ref().filter(|_| std::mem::take(&mut self.counted)) {
            tenant.open.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn count(&mut self) -> Result<(), Refusal> {
        let Some(tenant) = &self.tenant else { return Ok(()) };
        let limit = tenant.max_concurrent.unwrap_or(usize::MAX);
        let one_more = |open| (open < limit).then_some(open + 1);
        self.counted = tenant.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok();
        let message = || format!("This key's tenant already has its {limit} requests open.");
        if self.counted { Ok(()) } else { Err(Refusal::too_many("concurrency_limit", message())) }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.release();
    }
}

impl Proxy {
    pub(super) fn admit(&self, session: &mut Session, context: &mut Context) -> Result<(), Refusal> {
        let (settings, is_stopping) = (&*context.settings, self.gateway.stopping.load(Ordering::Relaxed));
        session.set_read_timeout(Some(settings.config.timeouts.client.0));
        session.set_write_timeout(Some(settings.config.timeouts.client.0));
        // To Pingora 0 is for ever, which spares it a timer. `head` has the real one.
        let keep_alive = session.get_keepalive().filter(|_| !is_stopping).map(|_| 0);
        session.set_keepalive(keep_alive);

        context.record.arrival = settings.destinations.as_ref().map(|to| Arrival::note(session, to));
        let head = session.req_header();
        context.record.adopt_id(&head.headers);
        super::head::check_size(head)?;
        context.purpose = purpose(&head.method, head.uri.path(), settings)?;
        context.record.route = match context.purpose {
            Purpose::Health | Purpose::Ready => None,
            Purpose::Models(_) => Some("/v1/models"),
            Purpose::Inference(route) => Some(route.path),
            Purpose::Passthrough(_) => Some(PASSTHROUGH.path),
        };
        if context.record.route.is_none() {
            return Ok(());
        }
        context.client.tenant = authenticate(&head.headers, settings)?;
        context.record.tenant = context.client.tenant.as_ref().map(|tenant| tenant.name.clone());
        if is_stopping {
            return Err(stopping());
        }
        match context.purpose {
            Purpose::Models(_) => return Ok(()),
            Purpose::Inference(_) if is_compressed(&head.headers) => {
                let message = "A compressed request body is not supported.";
                return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_request", message));
            }
            _ => body::check_size(body::declared_size(&head.headers), &settings.config.limits)?,
        }
        context.client.count()
    }
}

pub fn stopping() -> Refusal {
    Refusal::unavailable("stopping", "The gateway is shutting down.")
}

fn purpose(method: &Method, path: &str, settings: &Settings) -> Result<Purpose, Refusal> {
    if let Some(route) = Route::find(method, path) {
        return Ok(Purpose::Inference(route));
    }
    let passing = settings.config.pools.iter().find(|(_, pool)| pool.passthrough.iter().any(|passed| passed == path));
    let is_read = matches!(*method, Method::GET | Method::HEAD);
    match (path, path.strip_prefix("/v1/models/"), passing) {
        ("/health", ..) if is_read => Ok(Purpose::Health),
        ("/ready", ..) if is_read => Ok(Purpose::Ready),
        ("/v1/models", ..) if is_read => Ok(Purpose::Models(None)),
        (_, Some(model), _) if is_read => {
            Ok(Purpose::Models(Some(percent_encoding::percent_decode_str(model).decode_utf8_lossy().into())))
        }
        _ if Route::find(&Method::POST, path).is_some() => {
            Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("{path} takes POST.")))
        }
        (.., Some((pool, _))) => Ok(Purpose::Passthrough(pool.clone())),
        _ => Err(Refusal::not_found("unknown_route", format!("There is no route {method} {}.", excerpt(path)))),
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let encoding = headers.get(CONTENT_ENCODING).filter(|encoding| !encoding.is_empty());
    encoding.is_some_and(|encoding| !encoding.as_bytes().eq_ignore_ascii_case(b"identity"))
}

fn authenticate(headers: &HeaderMap, settings: &Settings) -> Result<Option<Arc<Tenant>>, Refusal> {
    if settings.tenants.is_empty() {
        return Ok(None);
    }
    let keys = [bearer(headers), headers.get("x-api-key").and_then(|key| key.to_str().ok())];
    let tenant = keys.iter().flatten().find_map(|key| settings.tenants.get(*key));
    let message = match keys {
        [None, None] => "Send an API key, as `Authorization: Bearer KEY`.",
        _ => "The API key is not valid.",
    };
    tenant.cloned().map(Some).ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| key.trim())
}
