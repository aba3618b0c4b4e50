//! Keeps a request that crashes workers from taking down its pool, however often it is retried or sent again.
//!
//! When a worker crashes, the requests that it had not answered are judged together, and the likely causes get a
//! strike. The rest are retried as usual. With one strike a request goes only where a worker is left over, and one such
//! request at a time. With two it is refused. An answer clears its strike.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use twox_hash::XxHash3_64;

use super::failure::{Cause, Failure};
use super::search::Search;
use super::vitals::Vitals;
use crate::clock::{self, Seconds};
use crate::error::Refusal;
use crate::fleet::{Target, Worker};
use crate::request::Request;
use crate::scheduler::Placement;

const STRIKES_LAST: Seconds = 600.0;
const MAX_STRIKES_KEPT: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// A dying process closes its connections and its port one by one, within about this long.
const DYING: Duration = Duration::from_millis(50);
/// Failures this close together are of one crash. By then the health check has marked the worker down, too.
const ONE_CRASH: Seconds = 3.0;
/// SGLang's server outlives its scheduler by seconds, and goes on taking requests. A silence this long may be that.
const LINGERING: Seconds = 2.0;
/// How far the time of a worker's last token, or the order in which it takes requests, may be off.
const SLACK: Seconds = 1.0;
/// Bodies up to this size are remembered once answered. Small ones are those that clients repeat.
const MAX_PROVEN_BYTES: usize = 16 << 10;
const PROVEN_SLOTS: usize = 1024;

pub struct Quarantine {
    /// The fingerprints of requests that were answered lately. Each overwrites another.
    proven: Box<[AtomicU64]>,
    /// While false, no request takes a lock here.
    has_strikes: AtomicBool,
    strikes: Mutex<LruCache<u64, Strikes>>,
    casualties: Mutex<VecDeque<Casualty>>,
    crashes: Mutex<Vec<(Arc<str>, Seconds)>>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// What is held against one request.
#[derive(Clone)]
pub struct Strikes {
    count: u32,
    /// The latest crash: its worker and its time.
    worker: Arc<str>,
    at: Seconds,
}

/// An attempt that failed as if its worker had crashed.
#[derive(Clone, PartialEq)]
struct Casualty {
    worker: Arc<str>,
    fingerprint: u64,
    sent: Seconds,
    failed: Seconds,
}

pub enum Finding {
    NoCrash,
    Bystander,
    Suspect(Strikes),
}

impl Default for Quarantine {
    fn default() -> Self {
        Self {
            proven: (0..PROVEN_SLOTS).map(|_| AtomicU64::new(0)).collect(),
            has_strikes: AtomicBool::new(false),
            strikes: Mutex::new(LruCache::new(MAX_STRIKES_KEPT)),
            casualties: Mutex::default(),
            crashes: Mutex::default(),
            turn: Arc::default(),
        }
    }
}

impl Quarantine {
    /// What is held against a request that has just arrived.
    pub fn strikes_of(&self, request: &Request) -> Option<Strikes> {
        if !self.has_strikes.load(Ordering::Relaxed) {
            return None;
        }
        let fingerprint = fingerprint(request);
        let mut strikes = self.strikes.lock();
        while strikes.peek_lru().is_some_and(|(_, oldest)| clock::now() - oldest.at > STRIKES_LAST) {
            strikes.pop_lru();
        }
        self.has_strikes.store(!strikes.is_empty(), Ordering::Relaxed);
        strikes.peek(&fingerprint).cloned()
    }

    /// Notes that a worker has answered the request.
    pub fn acquit(&self, request: &Request) {
        let has_strikes = self.has_strikes.load(Ordering::Relaxed);
        if has_strikes || request.body.size() <= MAX_PROVEN_BYTES {
            let fingerprint = fingerprint(request);
            self.proven_slot(fingerprint).store(fingerprint, Ordering::Relaxed);
            if has_strikes {
                self.strikes.lock().pop(&fingerprint);
            }
        }
    }

    /// Finds out whether the worker of an attempt that was `sent` then has crashed, and whether the request may be why.
    /// One that `is_suspect` already, or has seen another crash, gets no benefit of the doubt.
    pub async fn investigate(&self, failure: &Failure, search: &Search, sent: Seconds, is_suspect: bool) -> Finding {
        let [target] = &failure.targets[..] else { return Finding::NoCrash };
        // vLLM answers 500 to every request when its core dies, and a proxy before an engine answers 502.
        let has_closed = match &failure.cause {
            Cause::Broken(_) => true,
            cause if matches!(cause.status().map(u16::from), Some(500 | 502)) => false,
            _ => return Finding::NoCrash,
        };
        let worker = target.worker.endpoint.name.clone();
        let own = Casualty { worker, fingerprint: fingerprint(search.request()), sent, failed: clock::now() };
        self.enter(own.clone());
        if has_closed {
            tokio::time::sleep(DYING).await;
        }
        if Vitals::of(&target.worker, &search.served).await != Vitals::Crashed {
            self.casualties.lock().retain(|other| *other != own);
            return Finding::NoCrash;
        }
        target.worker.endpoint.suspect.notify_one();
        self.note_crash(&own);
        // The worker's other requests are failing meanwhile.
        tokio::time::sleep(DYING).await;
        let last_token = search.served.pool.state.fleet.last_answer(target);
        if is_suspect || self.is_likely_cause(&own, last_token) {
            Finding::Suspect(self.strike(own, target))
        } else {
            Finding::Bystander
        }
    }

    /// Waits until no other suspect is being tried, so that a second crash has one cause.
    pub async fn turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }

    /// Refuses to send a suspect to the last live worker of its kind.
    pub fn check_risk(&self, strikes: &Strikes, search: &Search, placement: &Placement) -> Result<(), Refusal> {
        let legs = || placement.prefill.iter().chain([&placement.main]).map(|lease| &*lease.target().worker);
        let model = search.request().model.as_deref();
        let lists_model = |worker: &Worker| worker.models.iter().any(|card| Some(&*card.id) == model);
        let is_spared = |chosen: &Worker| {
            let is_peer = |other: &&Arc<Worker>| {
                other.url() != chosen.url() && other.role == chosen.role && (lists_model(other) || !lists_model(chosen))
            };
            let mut peers = search.served.pool.workers.iter().filter(is_peer).peekable();
            // A lone worker that has come back gets one more try, or a bystander would be shut out for good.
            let is_lone = peers.peek().is_none() && legs().any(|worker| worker.url() == &*strikes.worker);
            is_lone || peers.any(|peer| peer.takes_work() && !self.has_just_crashed(peer))
        };
        if legs().all(is_spared) {
            return Ok(());
        }
        let message =
            "A worker crashed while it had this request, so the request is not sent to the last one that is up.";
        Err(Refusal::unavailable("request_quarantined", message))
    }

    /// An engine dies of a request as it takes it. So the cause is the last to arrive, or, if the worker fell silent
    /// well before it closed, one that arrived as the silence began.
    fn is_likely_cause(&self, own: &Casualty, last_token: Option<Seconds>) -> bool {
        let casualties = self.casualties.lock();
        let on_worker = || casualties.iter().filter(|it| it.worker == own.worker);
        let crashed = on_worker().map(|it| it.failed).fold(own.failed, Seconds::min);
        let is_proven = |it: &Casualty| self.proven_slot(it.fingerprint).load(Ordering::Relaxed) == it.fingerprint;
        // A request that was sent to a worker already dead is no cause, and must not hide the one that is.
        let is_candidate = |it: &&Casualty| it.sent < crashed && !is_proven(it);
        let candidates = || on_worker().filter(is_candidate);
        if !is_candidate(&own) {
            return false;
        }
        if candidates().all(|other| other.sent <= own.sent) {
            return true;
        }
        let last_token = last_token.unwrap_or(Seconds::MIN);
        let unanswered_since = candidates().map(|it| it.sent).filter(|sent| *sent >= last_token).reduce(Seconds::min);
        let silence = unanswered_since.unwrap_or(last_token);
        let is_at_its_start = |it: &Casualty| (last_token - SLACK..=silence + SLACK).contains(&it.sent);
        own.failed - silence >= LINGERING
            && candidates().any(|it| it.fingerprint == own.fingerprint && is_at_its_start(it))
    }

    fn strike(&self, casualty: Casualty, target: &Target) -> Strikes {
        let mut strikes = self.strikes.lock();
        let count = match strikes.peek(&casualty.fingerprint) {
            // A copy of this request has had the strike for this crash.
            Some(earlier) if earlier.at > casualty.sent => return earlier.clone(),
            Some(earlier) => earlier.count + 1,
            None => 1,
        };
        log::warn!("{} crashed with a request that may be the cause; strikes against it: {count}", target.worker.url());
        let struck = Strikes { count, worker: casualty.worker, at: clock::now() };
        strikes.put(casualty.fingerprint, struck.clone());
        self.has_strikes.store(true, Ordering::Relaxed);
        struck
    }

    fn enter(&self, casualty: Casualty) {
        let mut casualties = self.casualties.lock();
        while casualties.front().is_some_and(|oldest| casualty.failed - oldest.failed > ONE_CRASH) {
            casualties.pop_front();
        }
        casualties.push_back(casualty);
    }

    fn note_crash(&self, casualty: &Casualty) {
        let mut crashes = self.crashes.lock();
        crashes.retain(|(worker, at)| *worker != casualty.worker && casualty.failed - at < ONE_CRASH);
        crashes.push((casualty.worker.clone(), casualty.failed));
    }

    fn has_just_crashed(&self, worker: &Worker) -> bool {
        self.crashes.lock().iter().any(|(url, at)| **url == *worker.url() && clock::now() - at < ONE_CRASH)
    }

    fn proven_slot(&self, fingerprint: u64) -> &AtomicU64 {
        &self.proven[fingerprint as usize % PROVEN_SLOTS]
    }
}

impl Strikes {
    /// Refuses a request that has crashed two workers, with a status that no SDK tries again.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.count < 2 {
            return Ok(());
        }
        let message = "Workers have crashed twice on this request, so it is refused for ten minutes.";
        Err(Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, "request_quarantined", message))
    }
}

/// Each tenant has its own fingerprints, so that none can get another's request refused.
fn fingerprint(request: &Request) -> u64 {
    let tenant = XxHash3_64::oneshot(request.tenant.as_deref().unwrap_or_default().as_bytes());
    let route = XxHash3_64::oneshot_with_seed(tenant, request.route.path.as_bytes());
    crate::request::mix(route ^ XxHash3_64::oneshot(request.body.original()))
}
