//! A request's entry for the access log and its span.

use std::net::IpAddr;
use std::time::SystemTime;

use pingora_proxy::Session;

use super::Record;
use crate::clock::{self, Seconds};
use crate::control::Gateway;
use crate::fleet::Target;
use crate::observe::{Destinations, Entry, Recorded, Trace};
use crate::request::{Kind, Request};

/// What is noted of a request as it arrives, if it is to be reported.
pub struct Arrival {
    time: SystemTime,
    trace: Option<Trace>,
    client: Option<IpAddr>,
    method: &'static str,
    is_recorded: bool,
    recorded: Option<Recorded>,
}

impl Arrival {
    pub fn note(session: &mut Session, destinations: &Destinations) -> Box<Self> {
        let known = ["POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"];
        Box::new(Self {
            time: SystemTime::now(),
            trace: Trace::join(session.req_header_mut(), destinations),
            client: session.client_addr().and_then(|address| address.as_inet()).map(|address| address.ip()),
            method: known.into_iter().find(|name| session.req_header().method == *name).unwrap_or("_OTHER"),
            is_recorded: destinations.recording.is_some(),
            recorded: None,
        })
    }

    pub fn note_prompt(&mut self, request: &Request) {
        let is_wanted = self.is_recorded && request.route.kind != Kind::Utility;
        self.recorded = is_wanted.then(|| Recorded::of(request, self.time));
    }

    pub fn report(self, record: &Record, route: &'static str, gateway: &Gateway) {
        let Some(destinations) = gateway.snapshot.load().settings.destinations.clone() else { return };
        let ms = |seconds: Seconds| (seconds * 1e6).round() / 1e3;
        let place = |target: &Target| (target.worker.url().to_owned(), target.rank());
        let (worker, rank) = record.target.as_ref().map(place).unzip();
        let (prefill_worker, prefill_rank) = record.prefill.as_ref().map(place).unzip();
        let (pool, policy) = record.pool.as_ref().map(|pool| (pool.name.clone(), pool.policy.name.clone())).unzip();
        let entry = Entry {
            time: self.time,
            request_id: String::from_utf8_lossy(record.id.as_bytes()).into(),
            trace: self.trace,
            client: self.client,
            tenant: record.tenant.clone(),
            method: self.method,
            route,
            status: record.status.as_u16(),
            cause: record.cause,
            pool,
            policy,
            worker,
            rank,
            prefill_worker,
            prefill_rank,
            attempts: record.attempts,
            queue_ms: ms(record.queued),
            first_token_ms: record.first_token.map(|at| ms(at - record.started)),
            duration_ms: ms(clock::now() - record.started),
            prompt_tokens: record.usage.prompt,
            cached_tokens: record.usage.cached,
            predicted_cached_tokens: record.predicted.1,
            output_tokens: record.usage.output,
        };
        // A stream that reports no usage has about a token in each piece.
        let output_length = record.usage.output.map_or(record.pieces.max(1), |tokens| tokens as u32);
        let recorded = self.recorded.filter(|_| record.status.is_success() || record.pieces > 0);
        gateway.telemetry.report(&destinations, entry, recorded.map(|recorded| Recorded { output_length, ..recorded }));
    }
}
