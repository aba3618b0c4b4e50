//! Gathers a request's body, within the limits on its size, its pace and all bodies together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};

use crate::clock::{self, Seconds};
use crate::config::{Config, Limits};
use crate::control::Tenant;
use crate::error::Refusal;

/// The room that a declared length gets on trust. More is given only in step with what has come.
const FIRST_ROOM: usize = 128 << 10;

static BUFFERED: AtomicUsize = AtomicUsize::new(0);

pub fn buffered_bytes() -> usize {
    BUFFERED.load(Ordering::Relaxed)
}

/// A body on its way in.
pub struct BodyBuffer<'a> {
    /// The length that the head states, or 0.
    pub declared: usize,
    joined: Vec<u8>,
    counted: Counted,
    config: &'a Config,
    started: Seconds,
}

/// A body that counts as buffered for as long as any slice of it lives.
struct Counted {
    bytes: Bytes,
    count: usize,
    /// The count of the tenant, where there are others to leave room for.
    tenant: Option<Arc<AtomicUsize>>,
}

impl<'a> BodyBuffer<'a> {
    pub fn new(headers: &HeaderMap, tenant: Option<&Tenant>, config: &'a Config, started: Seconds) -> Self {
        let tenant = tenant.filter(|_| config.tenants.len() > 1).map(|tenant| tenant.buffered.clone());
        let counted = Counted { bytes: Bytes::new(), count: 0, tenant };
        Self { declared: declared_size(headers), joined: Vec::new(), counted, config, started }
    }

    pub fn received(&self) -> usize {
        self.joined.len()
    }

    pub fn push(&mut self, chunk: &[u8]) -> Result<(), Refusal> {
        self.room_for(chunk.len()).extend_from_slice(chunk);
        self.count()
    }

    /// The bytes so far, with room for `adding` more and one to spare. Whoever appends must then `count`.
    pub fn room_for(&mut self, adding: usize) -> &mut Vec<u8> {
        let filled = self.joined.len() + adding;
        if (self.joined.capacity()..=self.declared).contains(&filled) {
            let room = self.declared.min(FIRST_ROOM.max(8 * filled));
            self.joined.reserve_exact(room + 1 - self.joined.len());
        }
        &mut self.joined
    }

    /// Holds what has arrived to the limits.
    pub fn count(&mut self) -> Result<(), Refusal> {
        self.counted.raise_to(self.joined.len(), &self.config.limits)?;
        check_pace(self.config, self.started)
    }

    /// The whole body, given its last chunk. One that comes as a single chunk is not copied.
    pub fn finish(mut self, last: Bytes) -> Result<Bytes, Refusal> {
        self.counted.bytes = if self.joined.is_empty() {
            self.counted.raise_to(last.len(), &self.config.limits)?;
            last
        } else {
            self.push(&last)?;
            self.joined.into()
        };
        Ok(Bytes::from_owner(self.counted))
    }
}

impl Counted {
    fn raise_to(&mut self, count: usize, limits: &Limits) -> Result<(), Refusal> {
        check_size(count, limits)?;
        let more = count - self.count;
        self.count = count;
        if more == 0 {
            return Ok(());
        }
        let total = BUFFERED.fetch_add(more, Ordering::Relaxed) + more;
        // A tenant must leave as much free as its other bodies take, so it stops at about half of what others leave it.
        let other_bodies =
            self.tenant.as_ref().map_or(0, |tenant| tenant.fetch_add(more, Ordering::Relaxed) + more - count);
        if total + other_bodies > limits.buffered.bytes() {
            return Err(Refusal::unavailable("overloaded", "The gateway has no room for more request bodies."));
        }
        Ok(())
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        BUFFERED.fetch_sub(self.count, Ordering::Relaxed);
        if let Some(tenant) = &self.tenant {
            tenant.fetch_sub(self.count, Ordering::Relaxed);
        }
    }
}

pub fn declared_size(headers: &HeaderMap) -> usize {
    headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0)
}

pub fn check_size(size: usize, limits: &Limits) -> Result<(), Refusal> {
    if size <= limits.body.bytes() {
        return Ok(());
    }
    let message = format!("The request body is over the limit of {}.", limits.body);
    Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
}

/// Ends an upload that has trickled since `started`.
pub fn check_pace(config: &Config, started: Seconds) -> Result<(), Refusal> {
    if clock::now() - started <= 10.0 * config.timeouts.client.as_seconds() { Ok(()) } else { Err(too_slow()) }
}

pub fn too_slow() -> Refusal {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "slow_client", "The request body came too slowly.")
}
