//! Who is asking: the client's key, its tenant's limits, and the id that its request goes by.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::edge::Cors;
use crate::control::{Settings, Tenant};
use crate::error::Refusal;
use crate::quota::{self, Reservation};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Once counted, a client counts against its tenant's limits until it is released or dropped.
pub struct Client {
    pub request_id: HeaderValue,
    /// `None` where the gateway has no keys.
    pub tenant: Option<Arc<Tenant>>,
    pub(super) cors: Cors,
    pub(super) reservation: Option<Reservation>,
    is_counted: bool,
}

impl Client {
    pub fn unknown() -> Self {
        let random = fastrand::u128(..);
        let id: [u8; 32] = std::array::from_fn(|digit| b"0123456789abcdef"[(random >> (4 * digit)) as usize & 0xf]);
        let request_id = HeaderValue::from_bytes(&id).expect("hex digits");
        Self { request_id, tenant: None, cors: Cors::Off, reservation: None, is_counted: false }
    }

    /// Goes by the client's own id, if it sent a sensible one.
    pub fn adopt_id(&mut self, headers: &HeaderMap) {
        if let Some(id) = headers.get(REQUEST_ID)
            && (1..=128).contains(&id.len())
            && id.as_bytes().iter().all(u8::is_ascii_graphic)
        {
            self.request_id = id.clone();
        }
    }

    pub fn authenticate(&mut self, headers: &HeaderMap, settings: &Settings) -> Result<(), Refusal> {
        if settings.tenants.is_empty() {
            return Ok(());
        }
        let keys = [bearer(headers), headers.get("x-api-key").and_then(|key| key.to_str().ok())];
        self.tenant = keys.iter().flatten().find_map(|key| settings.tenants.get(*key)).cloned();
        let message = match keys {
            _ if self.tenant.is_some() => return Ok(()),
            [None, None] => "Send an API key, as `Authorization: Bearer KEY`.",
            _ => "The API key is not valid.",
        };
        Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    pub fn tenant_name(&self) -> Option<Arc<str>> {
        self.tenant.as_ref().map(|tenant| tenant.name.clone())
    }

    pub fn is_trusted(&self) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.trusted)
    }

    pub fn count(&mut self) -> Result<(), Refusal> {
        let Some(tenant) = &self.tenant else { return Ok(()) };
        let one_more = |open| tenant.max_concurrent.is_none_or(|limit| open < limit).then_some(open + 1);
        if tenant.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            let limit = tenant.max_concurrent.unwrap_or_default();
            let message = format!("This key's tenant already has its {limit} requests open.");
            return Err(Refusal::too_many("concurrency_limit", message));
        }
        self.is_counted = true;
        Ok(())
    }

    /// Ends the request's hold on its tenant's limits, and charges the `tokens` that it has used.
    pub fn release(&mut self, tokens: u64) {
        let Some(tenant) = &self.tenant else { return };
        if let Some(reservation) = self.reservation.take() {
            tenant.quota.ledger.lock().settle(reservation, tokens, quota::now());
        }
        if std::mem::take(&mut self.is_counted) {
            tenant.open.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.release(0);
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| key.trim())
}
