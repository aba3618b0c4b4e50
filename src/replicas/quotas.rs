//! Shares tenants' tallies through the store, where each tenant has a hash with a field for each process.
//!
//! One round writes our tallies and reads everyone's. What is asked for during a round goes together in the next.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, RedisResult};
use tokio::sync::{Notify, oneshot};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::store::Store;
use crate::quota::{self, Millis, Quota, Tally, TallyId};
use crate::throttle::throttled;

/// A part of each key. It rises whenever `Tally` changes.
const VERSION: u32 = 1;
/// Requests wait for the store, so it counts as down sooner here than for routing.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// Time for a connection and a round, in case the task that does them has stopped.
const ROUND_TIMEOUT: Duration = Duration::from_secs(3);
/// How often every limited tenant has a round, and a store that is down is tried.
const BEAT: Duration = Duration::from_secs(1);
/// A live process has written its own tally within this time, so a copy that is older is safe for others to write.
const ORPHANED_AFTER: Millis = 5000;
const ABANDONED_AFTER_SECONDS: i64 = 2 * 86_400;

#[derive(Default)]
pub struct QuotaLink {
    next: Mutex<NextRound>,
    has_work: Notify,
}

#[derive(Default)]
struct NextRound {
    quotas: HashMap<Arc<str>, Arc<Quota>>,
    waiters: Vec<oneshot::Sender<()>>,
    is_store_down: bool,
}

/// The store did not answer, so the ledger has only what it knew.
pub struct StoreDown;

/// What the link needs to know of its gateway, which may change at any time.
pub trait Members: Sync {
    /// Those of the tenants that have limits.
    fn quotas(&self) -> Vec<Arc<Quota>>;
    /// The other gateways that are alive.
    fn peers(&self) -> Option<u64>;
}

/// What was true at the last good round.
struct Contact {
    at: Millis,
    peers: u64,
}

impl QuotaLink {
    /// Has this process's tally written soon.
    pub fn publish(&self, quota: &Arc<Quota>) {
        self.next.lock().quotas.insert(quota.tenant.clone(), quota.clone());
        self.has_work.notify_one();
    }

    /// Returns once the store has this process's tally as it is now, and the ledger has those that the store then had.
    pub async fn sync(&self, quota: &Arc<Quota>) -> Result<(), StoreDown> {
        let (waiter, done) = oneshot::channel();
        {
            let next = &mut *self.next.lock();
            if next.is_store_down {
                return Err(StoreDown);
            }
            next.quotas.insert(quota.tenant.clone(), quota.clone());
            next.waiters.push(waiter);
        }
        self.has_work.notify_one();
        timeout(ROUND_TIMEOUT, done).await.ok().and_then(Result::ok).ok_or(StoreDown)
    }

    /// Does the rounds, and connects again after each failure.
    pub async fn run(&self, store: &Store, members: &impl Members) -> Infallible {
        let mut contact = Contact { at: quota::now(), peers: 0 };
        loop {
            let mut waiters = Vec::new();
            let Err(error) = self.share(store, members, &mut contact, &mut waiters).await;
            for quota in members.quotas() {
                quota.ledger.lock().isolate(contact.peers, contact.at);
            }
            // The waiters go on only now, so that they find their ledgers isolated.
            drop(waiters);
            let former = std::mem::replace(&mut *self.next.lock(), NextRound::while_down());
            if !former.is_store_down {
                let gateways = contact.peers + 1;
                log::warn!("taking 1/{gateways} of each tenant's limits, as the replicas' store fails: {error}");
            }
            drop(former);
            sleep(BEAT).await;
        }
    }

    /// Forgets an outage, of a store that has answered again or is no longer in the config.
    pub fn rejoin(&self, members: &impl Members) {
        if std::mem::take(&mut self.next.lock().is_store_down) {
            log::info!("tenants have their whole limits again");
            for quota in members.quotas() {
                quota.ledger.lock().rejoin();
            }
        }
    }

    async fn share(
        &self,
        store: &Store,
        members: &impl Members,
        contact: &mut Contact,
        waiters: &mut Vec<oneshot::Sender<()>>,
    ) -> RedisResult<Infallible> {
        let mut connection = store.connect(STORE_TIMEOUT).await?;
        let mut beat = interval(BEAT);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = beat.tick() => members.quotas().iter().for_each(|quota| self.publish(quota)),
                () = self.has_work.notified() => {}
            }
            let quotas = {
                let next = &mut *self.next.lock();
                waiters.append(&mut next.waiters);
                Vec::from_iter(next.quotas.drain().map(|(_, quota)| quota))
            };
            if quotas.is_empty() {
                continue;
            }
            round(store, &mut connection, &quotas).await?;
            *contact = Contact { at: quota::now(), peers: members.peers().unwrap_or(contact.peers) };
            self.rejoin(members);
            for waiter in waiters.drain(..) {
                _ = waiter.send(());
            }
        }
    }
}

impl NextRound {
    fn while_down() -> Self {
        Self { is_store_down: true, ..Self::default() }
    }
}

async fn round(store: &Store, connection: &mut MultiplexedConnection, quotas: &[Arc<Quota>]) -> RedisResult<()> {
    let key = |quota: &Quota| format!("{}:quota:v{VERSION}:{}", store.stated.name, quota.tenant);
    // As a transaction, so that of two gateways that want the last of a limit, one gets it.
    let mut commands = redis::pipe();
    commands.atomic();
    let mut revisions = Vec::with_capacity(quotas.len());
    for quota in quotas {
        let key = key(quota);
        let ledger = &mut *quota.ledger.lock();
        let own = ledger.own(quota::now());
        if let Some(own) = own {
            write(&mut commands, &key, own);
        }
        revisions.push(own.map_or(0, |own| own.revision));
        commands.hvals(&key);
    }
    let hashes: Vec<Vec<Vec<u8>>> = commands.query_async(connection).await?;

    let mut repairs = redis::pipe();
    for ((quota, fields), revision) in quotas.iter().zip(hashes).zip(revisions) {
        merge(quota, &key(quota), &fields, &mut repairs);
        let ledger = &mut *quota.ledger.lock();
        ledger.rejoin();
        ledger.note_round(revision, quota::now());
    }
    if repairs.is_empty() { Ok(()) } else { repairs.exec_async(connection).await }
}

/// Enters what the store has. The `repairs` remove what is spent, and restore what the store has lost or never got.
fn merge(quota: &Quota, key: &str, fields: &[Vec<u8>], repairs: &mut Pipeline) {
    let now = quota::now();
    let mut revisions = HashMap::<TallyId, u64>::new();
    for field in fields {
        match rmp_serde::from_slice::<Tally>(field) {
            Ok(tally) if tally.is_spent(now) => _ = repairs.hdel(key, tally.id).ignore(),
            Ok(tally) => {
                revisions.insert(tally.id, tally.revision);
                quota.ledger.lock().merge(tally);
            }
            Err(_) => {
                throttled!(warn, "skipping a count of tenant {} in the replicas' store: unreadable", quota.tenant)
            }
        }
    }
    for tally in quota.ledger.lock().tallies(now) {
        if revisions.get(&tally.id) < Some(&tally.revision) && now.saturating_sub(tally.updated) > ORPHANED_AFTER {
            write(repairs, key, tally);
        }
    }
}

fn write(commands: &mut Pipeline, key: &str, tally: &Tally) {
    let bytes = rmp_serde::to_vec(tally).expect("a tally holds only numbers");
    commands.hset(key, tally.id, bytes).ignore().expire(key, ABANDONED_AFTER_SECONDS).ignore();
}
