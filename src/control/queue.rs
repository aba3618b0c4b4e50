//! The task behind each pool's queue.

use std::sync::Arc;
use std::time::Duration;

use super::Gateway;
use crate::clock;
use crate::scheduler::PoolState;

/// Makes a pass over a pool's queue on each change and tick, with the pool as it is then, until the pool is gone.
pub async fn run(gateway: Arc<Gateway>, name: String, state: PoolState) -> Option<()> {
    loop {
        let pool = gateway.snapshot.load().pool(&name).filter(|served| served.pool.state.is(&state))?.pool.clone();
        let started = clock::now();
        let tick = pool.pass(started);
        drop(pool);
        // However long the queue and slow the script, passes take at most a quarter of a core.
        match Duration::from_secs_f64(3.0 * (clock::now() - started)) {
            rest if rest > Duration::from_micros(500) => tokio::time::sleep(rest).await,
            _ => tokio::task::yield_now().await,
        }
        match tick {
            Some(tick) => _ = tokio::time::timeout(Duration::from_secs_f64(tick), state.fleet.changed.notified()).await,
            None => state.fleet.changed.notified().await,
        }
    }
}
