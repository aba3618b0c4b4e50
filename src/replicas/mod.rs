//! Gateways that share a fleet tell each other what they do, through Valkey or Redis.
//!
//! Each keeps its own state and decides from it alone. What the others report is entered there as if it had happened
//! here, so the store is never on a request's path.

mod journal;
mod link;
mod message;
mod peers;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use redis::IntoConnectionInfo;
use redis::io::tcp::TcpSettings;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::journal::Journal;
use self::link::Link;
use crate::config::{self, Files};
use crate::scheduler::Pool;

/// The `[replicas]` table, with its secret read.
#[derive(Clone, PartialEq)]
pub struct Store {
    url: String,
    stated: config::Replicas,
}

impl Store {
    pub fn read(stated: &config::Replicas, files: &mut Files) -> Result<Self, String> {
        let store = Self { url: stated.store.read_one(files)?, stated: stated.clone() };
        store.client().map_err(|error| format!("expected redis://[user:password@]host:port ({error})"))?;
        Ok(store)
    }

    fn client(&self) -> redis::RedisResult<redis::Client> {
        let promptly = TcpSettings::default().set_nodelay(true);
        redis::Client::open(self.url.as_str().into_connection_info()?.set_tcp_settings(promptly))
    }
}

/// The pools that are being shared, by name.
#[derive(Default)]
pub struct Replicas(Mutex<HashMap<Arc<str>, Sharing>>);

struct Sharing {
    store: Store,
    pool: watch::Sender<Arc<Pool>>,
    gateways: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Replicas {
    /// Shares these versions of the pools through `store`, and nothing else.
    pub fn follow<'a>(&self, store: Option<&Store>, pools: impl Iterator<Item = &'a Arc<Pool>>) {
        let shared = &mut *self.0.lock();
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
        Some(self.0.lock().get(pool)?.gateways.load(Ordering::Relaxed))
    }
}

impl Sharing {
    fn start(store: &Store, pool: &Arc<Pool>) -> Self {
        let journal = Arc::new(Journal::new());
        let observer = journal.clone();
        pool.state.fleet.observer.store(Some(Arc::new(Box::new(move |event| observer.note(event)))));
        let (pool, gateways) = (watch::Sender::new(pool.clone()), Arc::<AtomicUsize>::default());
        let link = Link::new(store.clone(), &pool.borrow().name, journal, gateways.clone());
        let _task = AbortOnDropHandle::new(tokio::spawn(link.run(pool.subscribe())));
        Self { store: store.clone(), pool, gateways, _task }
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.pool.borrow().state.fleet.observer.store(None);
    }
}
