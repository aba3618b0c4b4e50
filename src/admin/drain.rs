//! Whether a worker is safe to stop. The page, `status` and `status --wait-drained` all go by this rule.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::status::{State, Status, TargetStatus};

#[derive(Serialize)]
pub struct Drain {
    pub url: String,
    /// Whether every rank of the worker is drained, in every pool that has it.
    pub is_safe: bool,
    /// How far it has got, as a sentence that begins with its URL.
    pub statement: String,
}

/// One of a worker's targets, with the name of its pool.
type Rank<'a> = (&'a str, &'a TargetStatus);

impl Drain {
    /// Each worker that some pool is draining. Those that are not yet safe to stop come first.
    pub fn all(status: &Status) -> Vec<Self> {
        let mut workers = ranks_by_worker(status);
        workers.retain(|_, ranks| ranks.iter().any(|(_, target)| target.state.drains()));
        let mut drains = Vec::from_iter(workers.iter().map(|(url, ranks)| Self::new(status, url, ranks)));
        drains.sort_by_key(|drain| drain.is_safe);
        drains
    }

    /// `None` if no pool has the worker.
    pub fn of(status: &Status, url: &str) -> Option<Self> {
        Some(Self::new(status, url, ranks_by_worker(status).get(url)?))
    }

    fn new(status: &Status, url: &str, ranks: &[Rank]) -> Self {
        let is_safe = ranks.iter().all(|(_, target)| target.state == State::Drained);
        let using = BTreeSet::from_iter(ranks.iter().filter(|(_, it)| !it.state.drains()).map(|(pool, _)| *pool));
        let progress = if is_safe {
            "drained, and safe to stop".into()
        } else if using.is_empty() {
            format!("draining: {}", open_requests(status, ranks))
        } else {
            let pools = Vec::from_iter(using).join(" and pool ");
            let refused = status.reloads.error.as_ref().map(|error| format!("; the last reload was refused: {error}"));
            format!("still taking requests in pool {pools}, without `drain = true`{}", refused.unwrap_or_default())
        };
        Self { url: url.into(), is_safe, statement: format!("{url} is {progress}") }
    }
}

fn ranks_by_worker(status: &Status) -> BTreeMap<&str, Vec<Rank<'_>>> {
    let mut workers = BTreeMap::<_, Vec<_>>::new();
    for pool in &status.pools {
        for target in &pool.targets {
            workers.entry(target.url.as_str()).or_default().push((pool.name.as_str(), target));
        }
    }
    workers
}

fn open_requests(status: &Status, ranks: &[Rank]) -> String {
    let ours: u32 = ranks.iter().map(|(_, target)| target.inflight).sum();
    let outside: f64 = ranks.iter().map(|(_, target)| target.outside).sum();
    let unfetched: u32 = ranks.iter().map(|(_, target)| target.unfetched).sum();
    let mut words = format!("{ours} open from this gateway, {outside:.0} from elsewhere");
    if unfetched > 0 {
        words += &format!(", {unfetched} whose cache decode may still fetch");
    }
    if status.is_cut_off() {
        words += "; the replicas' store is out of reach";
    } else if ours + unfetched == 0 && outside == 0.0 {
        words += "; its engine has not yet been asked for its load";
    }
    words
}
