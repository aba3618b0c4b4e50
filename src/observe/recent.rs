//! A pool's last few requests and where they went, for the live page.

use std::collections::VecDeque;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::clock::Seconds;

const KEPT: usize = 50;

#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Ended>>);

/// Takes no allocation to make, and keeps neither the client's headers nor a removed worker alive.
#[derive(Clone)]
pub struct Ended {
    /// Room for a UUID.
    pub id: SmallVec<[u8; 36]>,
    pub route: &'static str,
    pub tenant: Option<Arc<str>>,
    /// Targets, by id.
    pub target: Option<u64>,
    pub prefill: Option<u64>,
    pub attempts: u32,
    pub tokens: u32,
    pub predicted_cached_tokens: Option<u32>,
    pub at: Seconds,
    pub queued: Seconds,
    pub first_token: Option<Seconds>,
    pub duration: Seconds,
    pub status: StatusCode,
    pub cause: Option<&'static str>,
}

impl Recent {
    pub fn push(&self, ended: Ended) {
        let mut kept = self.0.lock();
        kept.truncate(KEPT - 1);
        kept.push_front(ended);
    }

    /// The latest comes first.
    pub fn list(&self) -> VecDeque<Ended> {
        self.0.lock().clone()
    }
}
