//! The last few minutes, kept so that the page has them when it opens. One task reads the running totals now and then,
//! so a request does nothing for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

use super::reading::{Figures, Outcomes, Reading, Trend};
use super::status::Status;
use crate::clock::{self, Seconds};
use crate::control::{Gateway, Snapshot};
use crate::supervise::supervise;

/// The page takes a longer pause between two points for a gap.
const PERIOD: Duration = Duration::from_secs(5);
/// Five minutes of points.
const POINTS: usize = 61;
/// Rates and quantiles are taken against the latest sample that is this old.
const WINDOW: Seconds = 10.0;
const MINUTE: Seconds = 60.0;
/// Enough for one to be a minute old.
const SAMPLES: usize = 14;
/// The name under which the requests that reach no pool are counted.
const UNROUTED: &str = "";

#[derive(Default)]
pub struct History {
    /// In both, the oldest comes first.
    samples: Mutex<VecDeque<Arc<Sample>>>,
    points: Mutex<VecDeque<Point>>,
}

/// Every pool's reading at one instant. The default is that of the gateway's start.
#[derive(Default)]
pub struct Sample {
    at: Seconds,
    reloads: u64,
    pools: BTreeMap<Arc<str>, Reading>,
}

#[derive(Clone, Serialize)]
pub struct Point {
    /// In Unix time, so that the page can join the points of one process to those of the next.
    at: Seconds,
    reloads: u64,
    pools: BTreeMap<Arc<str>, Figures>,
}

impl History {
    pub fn start(gateway: &Arc<Gateway>) -> Arc<Self> {
        let history = Arc::<Self>::default();
        let keep = |(history, gateway): (Arc<Self>, Arc<Gateway>)| async move {
            loop {
                history.add(Sample::take(&gateway, &gateway.snapshot.load()));
                tokio::time::sleep(PERIOD).await;
            }
        };
        supervise("the keeping of history", (history.clone(), gateway.clone()), keep).detach();
        history
    }

    fn add(&self, sample: Sample) {
        let point = self.point(&sample);
        push(&mut self.points.lock(), point, POINTS);
        push(&mut self.samples.lock(), sample.into(), SAMPLES);
    }

    pub fn points(&self) -> Vec<Point> {
        self.points.lock().clone().into()
    }

    pub fn point(&self, sample: &Sample) -> Point {
        let before = self.before(sample, WINDOW);
        let pools =
            sample.pools.keys().map(|name| (name.clone(), sample.compare(&before, name, Reading::figures_since)));
        let at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        Point { at, reloads: sample.reloads, pools: pools.collect() }
    }

    pub fn trends(&self, sample: &Sample, pool: &str) -> Vec<Trend> {
        sample.compare(&self.before(sample, WINDOW), pool, Reading::trends_since)
    }

    /// The status, with what has become of the requests of the minute before `sample`.
    pub fn status(&self, gateway: &Gateway, snapshot: &Snapshot, sample: &Sample) -> Status {
        let before = self.before(sample, MINUTE);
        let outcomes = |pool: &str| -> Outcomes {
            sample.compare(&before, pool, |now, then, _| now.outcomes.since(&then.outcomes))
        };
        let mut status = Status::of(gateway, snapshot);
        status.unrouted_last_minute = outcomes(UNROUTED);
        for pool in &mut status.pools {
            pool.last_minute = outcomes(&pool.name);
        }
        status
    }

    /// The latest sample that is older than `sample` by `age`.
    fn before(&self, sample: &Sample, age: Seconds) -> Arc<Sample> {
        self.samples.lock().iter().rfind(|kept| kept.at <= sample.at - age).cloned().unwrap_or_default()
    }
}

impl Sample {
    pub fn take(gateway: &Gateway, snapshot: &Snapshot) -> Self {
        let at = clock::now();
        let pools = snapshot.pools.iter().map(|served| (served.pool.name.clone(), Reading::of_pool(served, at)));
        let unrouted = (UNROUTED.into(), Reading::of_metrics(&gateway.unrouted));
        let reloads = gateway.reloads.lock().succeeded;
        Self { at, reloads, pools: pools.chain([unrouted]).collect() }
    }

    /// Gives `compare` a pool's two readings and the time between them. A pool that is new had counted nothing before.
    fn compare<T>(&self, before: &Self, pool: &str, compare: fn(&Reading, &Reading, Seconds) -> T) -> T {
        // Just after the start, a request or two would pass for a high rate.
        let elapsed = (self.at - before.at).max(1.0);
        compare(&self.pools[pool], before.pools.get(pool).unwrap_or(&Reading::default()), elapsed)
    }
}

fn push<T>(kept: &mut VecDeque<T>, item: T, most: usize) {
    if kept.len() == most {
        kept.pop_front();
    }
    kept.push_back(item);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sample of one pool that has ended this many requests with 429.
    fn sample(at: Seconds, refused: u64) -> Sample {
        let mut reading = Reading::default();
        reading.outcomes.statuses.insert(429, refused);
        Sample { at, reloads: 0, pools: [("main".into(), reading)].into() }
    }

    #[test]
    fn figures_are_those_of_the_present_and_memory_is_bounded() {
        let history = History::default();
        for tick in 0..1000 {
            history.add(sample(5.0 * tick as f64, 100 * tick.min(990)));
        }
        assert_eq!((history.points().len(), history.samples.lock().len()), (POINTS, SAMPLES));
        let failed = |point: &Point| serde_json::to_value(point).unwrap()["pools"]["main"]["failed"].clone();
        assert_eq!(failed(&history.points()[0]), 20.0);

        let now = sample(4995.5, 99_000);
        assert_eq!(failed(&history.point(&now)), 0.0);
        assert_eq!(history.before(&now, MINUTE).at, 4935.0);
    }
}
