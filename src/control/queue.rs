//! The task that gives a pool's queue driver the real clock.

use std::sync::Arc;
use std::time::Duration;

use super::gateway::Gateway;
use crate::clock::{self, Seconds};
use crate::scheduler::{Driver, Pause, PoolState, Wake};

/// The longest that a pass keeps its thread at a time.
const SLICE: Seconds = 0.0005;

/// Drives a pool's queue, with the pool as it is at each moment, until the pool is gone.
pub async fn run(gateway: Arc<Gateway>, name: String, state: PoolState) -> Option<()> {
    let mut driver = Driver::new(SLICE);
    loop {
        let pool = gateway.snapshot.load().pool(&name).filter(|served| served.pool.state.is(&state))?.pool.clone();
        let mut last = clock::now();
        let Pause { rest, wake } = driver.run(&pool, last, || {
            let before = std::mem::replace(&mut last, clock::now());
            last - before
        });
        drop(pool);
        // A timer cannot wait for much under a millisecond.
        if rest > SLICE {
            tokio::time::sleep(Duration::from_secs_f64(rest)).await;
        } else {
            tokio::task::yield_now().await;
        }
        match wake {
            Wake::AtOnce => {}
            Wake::OnChangeOrAfter(tick) => {
                _ = tokio::time::timeout(Duration::from_secs_f64(tick), state.fleet.changed()).await;
            }
            Wake::OnChange => state.fleet.changed().await,
        }
    }
}
