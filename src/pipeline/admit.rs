//! What is decided from the head alone: what the request is for, and whether it is within the limits.

use std::net::IpAddr;

use http::{HeaderMap, Method, StatusCode};
use pingora::http::RequestHeader;

use super::body;
use super::encoding::Encoding;
use super::exchange::Exchange;
use crate::config::Limits;
use crate::control::{Settings, is_trainer_route};
use crate::error::{Refusal, excerpt};
use crate::request::Route;
use crate::request::route::PASSTHROUGH;

/// The engines' HTTP servers may hang up on twice this, which would count against a worker.
const MAX_HEAD_BYTES: usize = 32 * 1024;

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
    /// A trainer's call, which is served as on the admin listener.
    Trainer,
}

impl Exchange {
    /// Decides what the head alone can tell: the route, the client's key and its tenant's limits.
    pub fn admit(&mut self, head: &mut RequestHeader, address: Option<IpAddr>) -> Result<Purpose, Refusal> {
        if let Some(destinations) = &self.settings.destinations {
            self.account.arrived(head, address, destinations);
        }
        self.client.adopt_id(&head.headers);
        let purpose = Purpose::of(head, &self.settings)?;
        let Some(label) = purpose.label() else {
            self.account.is_counted = false;
            return Ok(purpose);
        };
        self.account.summary.route = label;
        self.client.authenticate(&head.headers, &self.settings)?;
        self.account.summary.tenant = self.client.tenant_name();
        if self.pipeline.is_stopping() {
            return Err(Refusal::stopping());
        }
        if !matches!(purpose, Purpose::Models(_)) {
            purpose.check_body(&head.headers, &self.settings.config.limits)?;
            self.client.count()?;
        }
        Ok(purpose)
    }

    /// Gives back what the request holds of its tenant's limits, once its summary has its usage. It may be called again.
    pub(super) fn release(&mut self) {
        self.client.release();
    }
}

impl Purpose {
    pub(super) fn of(head: &RequestHeader, settings: &Settings) -> Result<Self, Refusal> {
        check_head_size(head)?;
        let (method, path) = (&head.method, head.uri.path());
        let pools = &settings.config.pools;
        let passing = || pools.iter().find(|(_, pool)| pool.passthrough.iter().any(|it| it == path));
        // A pool may claim one of SGLang's pages for itself.
        if let Some(route) = Route::find(method, path).filter(|route| !route.is_page() || passing().is_none()) {
            return Ok(Self::Inference(route));
        }
        let has_trainers = || pools.values().any(|pool| !pool.trainers.is_empty());
        let is_read = matches!(*method, Method::GET | Method::HEAD);
        match (path, path.strip_prefix("/v1/models/"), passing()) {
            ("/health", ..) if is_read => Ok(Self::Health),
            ("/ready", ..) if is_read => Ok(Self::Ready),
            ("/v1/models", ..) if is_read => Ok(Self::Models(None)),
            (_, Some(model), _) if is_read => {
                Ok(Self::Models(Some(percent_encoding::percent_decode_str(model).decode_utf8_lossy().into())))
            }
            _ if Route::find(&Method::POST, path).is_some() => {
                Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("{path} takes POST.")))
            }
            (.., Some((pool, _))) => Ok(Self::Passthrough(pool.clone())),
            _ if is_trainer_route(path) && has_trainers() => Ok(Self::Trainer),
            _ => Err(Refusal::not_found("unknown_route", format!("There is no route {method} {}.", excerpt(path)))),
        }
    }

    /// The route under which such requests are counted. Health checks and trainers' calls have none.
    pub(super) fn label(&self) -> Option<&'static str> {
        match self {
            Self::Health | Self::Ready | Self::Trainer => None,
            Self::Models(_) => Some("/v1/models"),
            Self::Inference(route) => Some(route.path),
            Self::Passthrough(_) => Some(PASSTHROUGH.path),
        }
    }

    /// Refuses a body by what the head says of it.
    pub(super) fn check_body(&self, headers: &HeaderMap, limits: &Limits) -> Result<(), Refusal> {
        if matches!(self, Self::Inference(_)) {
            Encoding::of(headers)?;
        }
        body::check_size(body::declared_size(headers), limits)
    }
}

fn check_head_size(head: &RequestHeader) -> Result<(), Refusal> {
    let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    if head.raw_path().len() + headers.sum::<usize>() <= MAX_HEAD_BYTES {
        return Ok(());
    }
    let message = "The request's path and headers are over the limit of 32 KiB.";
    Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "invalid_request", message))
}
