//! Whether a request may run: by its head, which tells what it is for, and then by the tokens that it may use.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use pingora::http::RequestHeader;

use super::body;
use super::edge::{self, ClientAddress, Cors};
use super::encoding::Encoding;
use super::exchange::Exchange;
use crate::config::Limits;
use crate::control::{Settings, Tenant, is_trainer_route};
use crate::error::{Refusal, excerpt};
use crate::quota::{self, Cost, Reservation};
use crate::request::route::PASSTHROUGH;
use crate::request::{Prompt, Request, Route};

/// The engines' HTTP servers may hang up on twice this, which would count against a worker.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// How often a request tries for a limit that other gateways keep taking first.
const SHARED_TRIES: usize = 3;

#[derive(Default)]
pub enum Purpose {
    #[default]
    Health,
    Ready,
    /// A browser's question whether a page may make a request.
    Preflight,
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
        self.client.cors = Cors::of(&head.headers, &self.settings.config.access);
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

    /// The client behind a connection from `peer`.
    pub fn client_address(&self, peer: IpAddr, headers: &HeaderMap) -> ClientAddress {
        ClientAddress::of(peer, headers, &self.settings.config.access)
    }

    /// Counts a prepared request against its tenant's limits, and holds the tokens that it may use.
    pub async fn reserve(&mut self, request: &Arc<Request>) -> Result<(), Refusal> {
        let Some(tenant) = self.limited_tenant() else { return Ok(()) };
        let mut cost = Cost::of(request);
        if tenant.allowance.token_ceiling().is_some_and(|(_, allowed)| cost.needed() > allowed) {
            // A body's size is too rough a ground for refusing it. The request's own hashes must wait for the tokenizer.
            let request = request.clone();
            let read = tokio::task::spawn_blocking(move || Prompt::of(request.route, &request.body).tokens);
            cost.prompt = read.await.map_err(|_| Refusal::stopping())?.into();
            cost.check_size(&tenant.allowance)?;
        }
        self.reserve_cost(cost).await
    }

    /// The same, for a request whose body is passed on unread.
    pub async fn reserve_unread(&mut self) -> Result<(), Refusal> {
        self.reserve_cost(Cost::UNREAD).await
    }

    fn limited_tenant(&self) -> Option<&Arc<Tenant>> {
        self.client.tenant.as_ref().filter(|tenant| tenant.allowance.is_limited())
    }

    async fn reserve_cost(&mut self, cost: Cost) -> Result<(), Refusal> {
        let Some(tenant) = self.limited_tenant() else { return Ok(()) };
        if self.settings.store.is_some() {
            return Box::pin(self.reserve_with_replicas(tenant.clone(), cost)).await;
        }
        let reservation = tenant.quota.ledger.lock().reserve(&tenant.allowance, &cost, quota::now())?;
        self.client.reservation = Some(reservation);
        Ok(())
    }

    /// Reserves here, and keeps the reservation if it still fits once the store has it.
    async fn reserve_with_replicas(&mut self, tenant: Arc<Tenant>, cost: Cost) -> Result<(), Refusal> {
        let Tenant { allowance, quota, .. } = &*tenant;
        let link = &self.pipeline.gateway.replicas.quotas;
        let reserve = || quota.ledger.lock().reserve(allowance, &cost, quota::now());
        for tried in 0..SHARED_TRIES {
            // The client holds the reservation, so that it is given back if this future is dropped.
            self.client.reservation = match reserve() {
                Ok(reservation) => Some(reservation),
                // A refusal needs fresh figures, since other gateways' requests may have ended.
                Err(_) if tried == 0 => None,
                Err(exceeded) => return Err(exceeded.into()),
            };
            let synced = link.sync(quota).await;
            let is_unconfirmed =
                |held: &mut Reservation| synced.is_err() || !quota.ledger.lock().confirms(allowance, held);
            if let Some(held) = self.client.reservation.take_if(is_unconfirmed) {
                quota.ledger.lock().cancel(held, quota::now());
                link.publish(quota);
            }
            if synced.is_err() {
                self.client.reservation = Some(reserve()?);
            }
            if self.client.reservation.is_some() {
                return Ok(());
            }
        }
        Err(Refusal::too_many(
            "rate_limit_exceeded",
            "Other requests of this key's tenant took what its limits had left.",
        ))
    }

    /// Gives back what the request holds of its tenant's limits, once its summary has its usage. It may be called again.
    pub(super) fn release(&mut self) {
        let usage = &self.account.summary.usage;
        let is_news = self.client.reservation.is_some() && self.settings.store.is_some();
        self.client.release(usage.prompt.unwrap_or(0).saturating_add(usage.output.unwrap_or(0)));
        if is_news && let Some(tenant) = &self.client.tenant {
            self.pipeline.gateway.replicas.quotas.publish(&tenant.quota);
        }
    }
}

impl Purpose {
    pub(super) fn of(head: &RequestHeader, settings: &Settings) -> Result<Self, Refusal> {
        check_head_size(head)?;
        if edge::is_preflight(head) {
            return Ok(Self::Preflight);
        }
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

    /// The route under which such requests are counted. Health checks, preflights and trainers' calls have none.
    pub(super) fn label(&self) -> Option<&'static str> {
        match self {
            Self::Health | Self::Ready | Self::Preflight | Self::Trainer => None,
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
