//! SGLang's disaggregation: both legs go out together and meet in a room on the prefill worker.

use crate::config::{RankCarrier, Role};
use crate::error::Refusal;
use crate::fleet::{Target, Worker};
use crate::json::Edits;
use crate::request::Request;

/// Each prompt of a batch gets its own bootstrap fields, so a batch of empty prompts would swell tenfold.
const MAX_BATCH: usize = 65_536;

pub fn check_batch(request: &Request) -> Result<(), Refusal> {
    match request.batch_size {
        Some(size) if size > MAX_BATCH => {
            Err(Refusal::invalid(format!("A batch of {size} prompts is over the limit of {MAX_BATCH}.")))
        }
        _ => Ok(()),
    }
}

/// Puts the rank in the field that the worker's release reads, or gives it back if that reads only the header.
pub fn pin_rank(rank: i64, worker: &Worker, request: &Request, edits: &mut Edits) -> Option<i64> {
    // An older decode worker would look for the cache on the prefill rank of that number.
    if worker.role == Role::Decode && !worker.capabilities.ranks_legs_apart {
        return None;
    }
    match worker.capabilities.route(request.route.path).and_then(|route| route.rank) {
        Some(RankCarrier::Field(name)) => edits.set(name, rank),
        Some(RankCarrier::Header) if worker.version.is_some() => return Some(rank),
        // The newest releases read this field on every route, whereas `/generate` ignores the header.
        Some(RankCarrier::Header) | None => edits.set("routed_dp_rank", rank),
    }
    None
}

/// Tells both legs where they meet: in a new room on `target`, which prefills.
pub fn bootstrap(request: &Request, target: &Target, prefill: &mut Edits, decode: &mut Edits) {
    let worker = &target.worker;
    let mut edits = Edits::default();
    let host = worker.config.url.host();
    // Prefill's balancer derives the rank from the room, so the two must agree. A room is never 0, and a batch
    // stays far below 2^63.
    let ranks = u64::from(worker.dp_size);
    let room = fastrand::u64(1..(1 << 62) / ranks) * ranks + u64::from(target.local);
    if let Some(size) = request.batch_size {
        edits.set("bootstrap_host", vec![host; size]);
        edits.set("bootstrap_port", vec![worker.bootstrap_port; size]);
        edits.set("bootstrap_room", Vec::from_iter((0..size as u64).map(|item| room + item * ranks)));
    } else {
        edits.set("bootstrap_host", host);
        edits.set("bootstrap_port", worker.bootstrap_port);
        edits.set("bootstrap_room", room);
    }
    if let Some(rank) = target.rank_for_worker(request.rank.is_some()) {
        edits.set("disagg_prefill_dp_rank", rank);
    }
    prefill.extend(&edits);
    decode.extend(&edits);
}

/// Its requests for embeddings and scores have no `cache_salt`.
pub fn takes_salt(request: &Request) -> bool {
    request.route.generates()
}
