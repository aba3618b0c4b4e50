//! One pool's connection to the store, where it has two streams: a short one of deltas, and a long one of memories
//! that a newcomer reads from its start.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamMaxlen, StreamReadOptions, StreamReadReply};
use redis::{AsyncCommands, RedisResult};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::journal::Journal;
use super::message::{Delta, VERSION, encode};
use super::peers::Peers;
use super::store::Store;
use crate::clock::{self, Seconds};
use crate::fleet::Fleet;
use crate::scheduler::Pool;
use crate::throttle::throttled;

/// The longest that a live gateway is silent.
const BEAT: Duration = Duration::from_millis(500);
const STORE_TIMEOUT: Duration = Duration::from_secs(3);
const PROBE_WAIT: Duration = Duration::from_secs(10);
/// A reader that falls further behind asks for a full sync.
const DELTAS_KEPT: usize = 4096;
const ENTRIES_PER_READ: usize = 256;
/// The streams of a pool that nobody serves any more go after this many seconds.
const ABANDONED_AFTER: i64 = 3600;
/// Bounds on the time that a gateway allows for the others' choices to reach it.
const MIN_LAG: Seconds = 0.002;
const MAX_LAG: Seconds = 0.010;
const FIELD: &str = "m";

pub struct Link {
    store: Store,
    pool_name: Arc<str>,
    deltas: String,
    memories: String,
    journal: Arc<Journal>,
    gateways: Arc<AtomicUsize>,
}

impl Link {
    pub fn new(store: Store, pool: &Arc<str>, journal: Arc<Journal>, gateways: Arc<AtomicUsize>) -> Self {
        let key = |stream| format!("{}:v{VERSION}:{pool}:{stream}", store.stated.name);
        Self { deltas: key("load"), memories: key("history"), pool_name: pool.clone(), store, journal, gateways }
    }

    pub async fn run(self: Arc<Self>, mut pool: watch::Receiver<Arc<Pool>>) {
        // History is read once, and what it says of ranks that are not known yet would be lost.
        _ = timeout(PROBE_WAIT, pool.wait_for(|pool| !pool.workers.is_empty() && !pool.is_probing())).await;
        let (mut last_memory, mut last_cause) = (String::from("0-0"), String::new());
        loop {
            let Err(error) = self.share(&mut pool, &mut last_memory).await;
            let cause = error.to_string();
            // Within a pipeline's error, only the text tells that the store is at `maxmemory`.
            if cause.contains("OOM") && self.make_room().await.is_ok_and(|removed| removed > 0) {
                throttled!(warn, "pool {}: the replicas' store is full; lower `history`", self.pool_name);
                continue;
            }
            if self.gateways.swap(0, Ordering::Relaxed) > 0 || cause != last_cause {
                log::warn!("pool {}: routing alone, as the replicas' store fails: {cause}", self.pool_name);
            }
            last_cause = cause;
            sleep(BEAT).await;
        }
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        self.store.connect(STORE_TIMEOUT).await
    }

    /// Removes the older half of each stream, which a full store allows, and gives the count of removed entries.
    async fn make_room(&self) -> RedisResult<usize> {
        let mut store = self.connect().await?;
        let mut removed = 0;
        for key in [&self.memories, &self.deltas] {
            let length: usize = store.xlen(key).await?;
            removed += store.xtrim::<_, usize>(key, StreamMaxlen::Equals(length / 2)).await?;
        }
        Ok(removed)
    }

    async fn share(&self, pool: &mut watch::Receiver<Arc<Pool>>, last_memory: &mut String) -> RedisResult<Infallible> {
        // A blocking read takes a connection to itself.
        let (reader, mut writer) = tokio::try_join!(self.connect(), self.connect())?;

        // An empty entry marks where our listening starts, and shows that the store takes writes.
        let start: String =
            writer.xadd_maxlen(&self.deltas, StreamMaxlen::Approx(DELTAS_KEPT), "*", &[(FIELD, "")]).await?;
        // Ids are the store's times, and another store's clock may be behind.
        if milliseconds(&start) < milliseconds(last_memory) {
            *last_memory = "0-0".into();
        }
        self.journal.start_over();
        let fleet = pool.borrow().state.fleet.clone();
        tokio::select! {
            failure = self.write(writer, &fleet) => failure,
            failure = self.read(reader, pool, start, last_memory) => failure,
        }
    }

    /// Sends news at once. What comes while a write is under way goes together in the next.
    async fn write(&self, mut store: MultiplexedConnection, fleet: &Fleet) -> RedisResult<Infallible> {
        let mut renew_at = 0.0;
        let mut round_trip = 0.0;
        loop {
            let (now, mut commands) = (clock::now(), redis::pipe());
            let (mut delta, memories) = self.journal.take(now);
            if delta.full_sync.is_some() {
                delta.sessions = Some(fleet.known_sessions(now));
            }
            let mut append =
                |key, kept, entry| _ = commands.xadd_maxlen(key, StreamMaxlen::Approx(kept), "*", &[(FIELD, entry)]);
            append(&self.deltas, DELTAS_KEPT, encode(&delta));
            memories.into_iter().for_each(|memory| append(&self.memories, self.store.stated.history.get(), memory));
            if now >= renew_at {
                commands.expire(&self.deltas, ABANDONED_AFTER).expire(&self.memories, ABANDONED_AFTER);
                renew_at = now + BEAT.as_secs_f64();
            }
            commands.exec_async(&mut store).await?;
            round_trip += ((clock::now() - now).min(MAX_LAG) - round_trip) / 16.0;
            // News takes a write, the others' read, and at worst the write before it.
            fleet.set_replica_lag((2.0 * round_trip).clamp(MIN_LAG, MAX_LAG));
            _ = timeout(BEAT, self.journal.has_news.notified()).await;
        }
    }

    async fn read(
        &self,
        mut store: MultiplexedConnection,
        pool: &mut watch::Receiver<Arc<Pool>>,
        mut last_delta: String,
        last_memory: &mut String,
    ) -> RedisResult<Infallible> {
        let mut peers = Peers::new(self.journal.id, &pool.borrow_and_update());
        let options = StreamReadOptions::default().block(BEAT.as_millis() as usize).count(ENTRIES_PER_READ);
        loop {
            let (keys, after) = ([&self.deltas, &self.memories], [&last_delta, &*last_memory]);
            let reply: Option<StreamReadReply> = store.xread_options(&keys, &after, &options).await?;
            if pool.has_changed().unwrap_or(false) {
                peers.renew(&pool.borrow_and_update());
            }
            for stream in reply.unwrap_or_default().keys {
                for entry in stream.ids {
                    if stream.key == self.memories {
                        self.decode(&entry).into_iter().for_each(|memory| peers.recall(memory));
                        *last_memory = entry.id;
                    } else {
                        self.decode(&entry).into_iter().for_each(|delta| self.hear(delta, &mut peers));
                        last_delta = entry.id;
                    }
                }
            }
            let gateways = peers.alive(clock::now());
            if self.gateways.swap(gateways, Ordering::Relaxed) != gateways {
                log::info!("pool {}: gateways that share it: {gateways}", self.pool_name);
            }
        }
    }

    fn hear(&self, delta: Delta, peers: &mut Peers) {
        if delta.from == self.journal.id {
            return;
        }
        if delta.wants_full_sync {
            self.journal.give_full_sync();
        }
        if !peers.hear(delta, clock::now()) {
            self.journal.ask_for_full_sync();
        }
    }

    fn decode<T: DeserializeOwned>(&self, entry: &StreamId) -> Option<T> {
        let bytes = entry.get::<Vec<u8>>(FIELD).filter(|bytes| !bytes.is_empty())?;
        let message = rmp_serde::from_slice(&bytes).ok();
        if message.is_none() {
            throttled!(warn, "pool {}: skipping entry {} of the replicas' store: unreadable", self.pool_name, entry.id);
        }
        message
    }
}

fn milliseconds(id: &str) -> Option<u64> {
    id.split('-').next()?.parse().ok()
}
