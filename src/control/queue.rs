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
        let pass = pool.pass(started);
        drop(pool);
        match Duration::from_secs_f64(pass.rest((clock::now() - started) / pass.decisions.max(1) as f64)) {
            rest if rest > Duration::from_micros(500) => tokio::time::sleep(rest).await,
            _ => tokio::task::yield_now().await,
        }
        match pass.tick {
            Some(tick) => _ = tokio::time::timeout(Duration::from_secs_f64(tick), state.fleet.changed.notified()).await,
            None => state.fleet.changed.notified().await,
        }
    }
}
