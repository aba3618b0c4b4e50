//! Watches an attempt that has no token yet: for its deadline, a dead worker, or a stall that another target could end.

use std::sync::OnceLock;
use std::time::Duration;

use super::failure::{Cause, Failure};
use super::search::Search;
use super::vitals::Vitals;
use crate::clock::{self, Seconds};
use crate::control::Gateway;
use crate::engine::plan::Order;
use crate::fleet::{Fleet, Liveness, Target};
use crate::scheduler::Placement;
use crate::throttle::throttled;

/// The pause between two looks grows with an attempt's age, within these bounds.
const MIN_PAUSE: Seconds = 1.0;
const MAX_PAUSE: Seconds = 5.0;

pub struct Watchdog {
    prefill: Option<Target>,
    main: Target,
    order: Order,
    pub sent: Seconds,
    pub deadline: Seconds,
    /// When the prefill leg ended.
    pub prefilled: OnceLock<Seconds>,
}

/// Why an attempt is given up.
pub enum Alarm {
    Failed(Box<Failure>),
    /// The target has stalled, which the fleet has counted, and the next attempt is already placed.
    Moved(Box<(Search, Placement)>),
}

impl Watchdog {
    pub fn new(prefill: Option<Target>, main: Target, order: Order, timeout: Seconds) -> Self {
        let sent = clock::now();
        Self { prefill, main, order, sent, deadline: sent + timeout, prefilled: OnceLock::new() }
    }

    /// The time before anything needs watching, which ends by `latest`. An attempt that is answered within it costs
    /// only the one timer that its deadline would need anyway.
    pub fn grace(&self, latest: Option<Seconds>) -> tokio::time::Sleep {
        let end = latest.map_or(self.deadline, |latest| latest.min(self.deadline));
        tokio::time::sleep(Duration::from_secs_f64((end - self.sent).clamp(0.0, MIN_PAUSE)))
    }

    pub async fn watch(&self, gateway: &Gateway, search: &Search, may_move: bool) -> Alarm {
        tokio::select! {
            biased;
            failure = self.lost(&search.served.pool.state.fleet) => Alarm::Failed(failure),
            alarm = self.moved(gateway, search), if may_move => alarm,
        }
    }

    /// Ends when no answer can be expected any more.
    async fn lost(&self, fleet: &Fleet) -> Box<Failure> {
        loop {
            let now = clock::now();
            let mut awaited = self.awaited();
            if now >= self.deadline {
                return Box::new(Failure { targets: awaited.cloned().collect(), cause: Cause::timed_out() });
            }
            if let Some(dead) = awaited.find(|target| fleet.liveness(target, self.sent, now) == Liveness::Dead) {
                return Failure::of(dead, Cause::out_of_reach());
            }
            drop(awaited);
            self.pause().await;
        }
    }

    /// Ends once the target has stalled and the request has a place at another.
    async fn moved(&self, gateway: &Gateway, search: &Search) -> Alarm {
        let pool = &search.served.pool;
        loop {
            // Decode has nothing to do until prefill has ended.
            let (target, since) = match (&self.prefill, self.prefilled.get()) {
                (Some(prefill), None) => (prefill, self.sent),
                (_, prefilled) => (&self.main, prefilled.copied().unwrap_or(self.sent)),
            };
            if pool.state.fleet.liveness(target, since, clock::now()) == Liveness::Stalled {
                // A worker that does not answer this may be dying of the request, which must then go nowhere else.
                if Vitals::of(&target.worker, &search.served).await == Vitals::Alive
                    && let Some(elsewhere) = place_elsewhere(gateway, search, target).await
                {
                    throttled!(
                        warn,
                        "a request has left {} rank {}, which has stalled",
                        target.worker.url(),
                        target.rank()
                    );
                    return Alarm::Moved(elsewhere);
                }
                tokio::time::sleep(Duration::from_secs_f64(MAX_PAUSE - MIN_PAUSE)).await;
            }
            tokio::time::sleep(Duration::from_secs_f64(self.interval())).await;
        }
    }

    /// Legs that go together wait for each other, so either may be the one that is stuck.
    fn awaited(&self) -> impl Iterator<Item = &Target> {
        let prefill = self.prefill.as_ref().filter(|_| self.prefilled.get().is_none());
        let main = Some(&self.main).filter(|_| prefill.is_none() || self.order == Order::Together);
        prefill.into_iter().chain(main)
    }

    fn interval(&self) -> Seconds {
        ((clock::now() - self.sent) / 20.0).clamp(MIN_PAUSE, MAX_PAUSE)
    }

    fn pause(&self) -> tokio::time::Sleep {
        tokio::time::sleep(Duration::from_secs_f64((self.deadline - clock::now()).clamp(0.0, self.interval())))
    }
}

/// A request moves only once, so another worker is preferred to another rank of one that may be stuck as a whole.
async fn place_elsewhere(gateway: &Gateway, search: &Search, stalled: &Target) -> Option<Box<(Search, Placement)>> {
    let mut other_rank = search.clone();
    other_rank.routing.attempt += 1;
    other_rank.routing.tried.push(stalled.id);
    let mut other_worker = other_rank.clone();
    other_worker.avoid_worker(stalled.worker.url());
    for mut search in [other_worker, other_rank] {
        if let Ok(placement) = search.place(gateway).await {
            return Some(Box::new((search, placement)));
        }
    }
    None
}
