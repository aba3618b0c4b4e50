//! Gateways that share a fleet tell each other what they do, through Valkey or Redis.
//!
//! Each keeps its own state and decides from it alone. What the others report is entered there as if it had happened
//! here, so routing never waits for the store. Only a request of a tenant with limits does, in `quotas`.

mod journal;
mod link;
mod message;
mod owners;
mod peers;
mod quotas;
mod store;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use owners::OwnersLink;
pub use quotas::{Members, QuotaLink, StoreDown};
pub use store::Store;

use self::journal::Journal;
use self::link::Link;
use crate::scheduler::Pool;
use crate::supervise::supervise;

#[derive(Default)]
pub struct Replicas {
    /// Those that are being shared, by name.
    pools: Mutex<HashMap<Arc<str>, Sharing>>,
    pub quotas: QuotaLink,
}

struct Sharing {
    store: Store,
    pool: watch::Sender<Arc<Pool>>,
    gateways: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Replicas {
    /// Shares these versions of the pools through `store`, and nothing else.
    pub fn follow<'a>(&self, store: Option<&Store>, pools: impl Iterator<Item = &'a Arc<Pool>>) {
        let shared = &mut *self.pools.lock();
        let mut former = std::mem::take(shared);
        let Some(store) = store else { return };
        for pool in pools {
            let kept = former.remove(&pool.name).filter(|sharing| sharing.store == *store);
            let sharing = kept.unwrap_or_else(|| Sharing::start(store, pool));
            sharing.pool.send_replace(pool.clone());
            shared.insert(pool.name.clone(), sharing);
        }
    }

    /// The gateways whose load on a shared pool is known, this one included. 0 while the store is out of reach.
    pub fn gateways(&self, pool: &str) -> Option<usize> {
        Some(self.pools.lock().get(pool)?.gateways.load(Ordering::Relaxed))
    }

    /// The other gateways that are alive, if the store is in reach.
    pub fn peers(&self) -> Option<u64> {
        let gateways = self.pools.lock().values().map(|sharing| sharing.gateways.load(Ordering::Relaxed)).max()?;
        (gateways as u64).checked_sub(1)
    }
}

impl Sharing {
    fn start(store: &Store, pool: &Arc<Pool>) -> Self {
        let journal = Arc::new(Journal::new());
        let observer = journal.clone();
        pool.state.fleet.observe(Some(Box::new(move |event| observer.note(event))));
        let (pool, gateways) = (watch::Sender::new(pool.clone()), Arc::<AtomicUsize>::default());
        let link = Link::new(store.clone(), &pool.borrow().name, journal, gateways.clone());
        let name = format!("pool {}: the link to the replicas", pool.borrow().name);
        let _task = supervise(name, (Arc::new(link), pool.subscribe()), |(link, pool)| link.run(pool));
        Self { store: store.clone(), pool, gateways, _task }
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.pool.borrow().state.fleet.observe(None);
    }
}
