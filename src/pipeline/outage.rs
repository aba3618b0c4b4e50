//! Tells a request whose workers have just gone, and which should wait for them, from one that has simply failed.

use std::time::Duration;

use super::search::Search;
use super::vitals::Vitals;
use crate::clock::{self, Seconds};
use crate::control::Gateway;
use crate::fleet::Target;

/// How long the health checks get to learn what the request already knows.
const VERDICT_WITHIN: Seconds = 2.0;
const POLL: Duration = Duration::from_millis(25);

/// Whether the search should start over: its pool is waiting for a worker, or one of the `lost` targets is back.
/// With `takes_survivor`, a worker that has lost the request but lives counts as back.
pub async fn calls_for_a_new_search(
    gateway: &Gateway,
    search: &mut Search,
    lost: &[Target],
    mut takes_survivor: bool,
) -> bool {
    let deadline = clock::now() + VERDICT_WITHIN;
    while clock::now() < deadline && search.reroute(gateway).is_ok() {
        let pool = &search.served.pool;
        if pool.awaits_worker(&search.routing, clock::now()) {
            return true;
        }
        let mut is_in_doubt = false;
        for target in lost {
            let current = pool.targets_of(target.worker.url()).first().map(|rank| &rank.worker);
            let Some(worker) = current.filter(|worker| worker.takes_work()) else { continue };
            if worker.epoch != target.worker.epoch {
                return true;
            }
            if Vitals::of(worker, &search.served).await != Vitals::Alive {
                worker.endpoint.suspect.notify_one();
                is_in_doubt = true;
            } else if takes_survivor {
                return true;
            }
        }
        if !is_in_doubt {
            return false;
        }
        // A worker may restart between two health checks.
        takes_survivor |= lost.len() == 1;
        tokio::time::sleep(POLL).await;
    }
    false
}
