//! One rank's events, in order and without holes: what is missed is replayed, or else the rank's entries are dropped.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::StreamExt;
use tokio::time::{sleep, timeout};
use zeromq::{DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::batch::Batch;
use super::mirror::Mirror;
use crate::clock::{self, Seconds};
use crate::config::Engine;
use crate::engine;
use crate::engine::event::EventSource;
use crate::fleet::{Fleet, Target};
use crate::throttle::throttled;

const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// What is known of a rank is kept this long after its feed breaks, in the hope of a replay.
const GRACE: Seconds = 5.0;

pub struct Feed {
    name: String,
    engine: Engine,
    source: EventSource,
    fleet: Arc<Fleet>,
    mirror: Mirror,
    /// The identity of the last batch applied.
    last: Option<(u64, u64)>,
    is_live: bool,
}

#[derive(PartialEq)]
enum CatchUp {
    Replayed,
    NoReplay,
}

impl Feed {
    pub fn new(pool: &str, fleet: &Arc<Fleet>, target: &Target, source: EventSource) -> Self {
        let name = format!("pool {pool}: cache events of {} rank {}", target.worker.url(), target.rank());
        let mirror = Mirror::new(fleet.clone(), target.slot);
        Self { name, engine: target.worker.engine, source, mirror, fleet: fleet.clone(), last: None, is_live: false }
    }

    pub async fn run(mut self) {
        let mut broken_at = None;
        loop {
            let Err(error) = self.listen().await;
            if self.is_live || broken_at.is_none() {
                throttled!(warn, "{} at {} are out of reach: {error:#}", self.name, self.source.endpoint);
                broken_at = Some(clock::now());
            }
            self.set_live(false);
            if broken_at.is_some_and(|at| clock::now() - at > GRACE) {
                self.mirror.release();
                self.last = None;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn listen(&mut self) -> Result<Infallible> {
        let mut socket = SubSocket::new();
        // The socket would reconnect unseen, perhaps to an engine that has restarted.
        let mut breaks =
            socket.monitor().filter(|event| std::future::ready(matches!(event, SocketEvent::Disconnected(_))));
        socket.subscribe(&self.source.topic).await?;
        timeout(TIMEOUT, socket.connect(&self.source.endpoint)).await.ok().context("no connection")??;
        let mut has_replayed = self.catch_up().await == CatchUp::Replayed;
        self.set_live(true);
        loop {
            let batch = tokio::select! {
                biased;
                _ = breaks.next() => bail!("the connection closed"),
                message = socket.recv() => Batch::of(message?)?,
            };
            if batch.sequence > self.next() {
                has_replayed |= self.catch_up().await == CatchUp::Replayed;
            }
            // A replay runs ahead of the socket.
            if !(has_replayed && batch.sequence < self.next()) {
                self.apply(&batch);
            }
        }
    }

    async fn catch_up(&mut self) -> CatchUp {
        let Some(endpoint) = self.source.replay_endpoint.clone() else { return CatchUp::NoReplay };
        if let Err(error) = self.replay(&endpoint).await {
            throttled!(warn, "{}: no replay from {endpoint}: {error:#}", self.name);
            return CatchUp::NoReplay;
        }
        CatchUp::Replayed
    }

    async fn replay(&mut self, endpoint: &str) -> Result<()> {
        // Our last batch comes again, unless the engine has restarted or has moved on too far.
        let mut replay = ReplayStream::start(endpoint, self.last.map_or(0, |(sequence, _)| sequence)).await?;
        if self.last.is_some() && replay.next().await?.map(|batch| batch.identity()) != self.last {
            self.lose_track("some cannot be replayed");
            replay = ReplayStream::start(endpoint, 0).await?;
        }
        while let Some(batch) = replay.next().await? {
            self.apply(&batch);
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn apply(&mut self, batch: &Batch) {
        if self.last.is_some() && batch.sequence != self.next() {
            self.lose_track("their sequence is broken");
        }
        let orphans = self.mirror.orphans;
        match engine::events::decode(self.engine, &batch.payload) {
            Some(events) => {
                for event in &events {
                    self.mirror.apply(event);
                }
            }
            None => self.lose_track("a batch is unreadable"),
        }
        if orphans == 0 && self.mirror.orphans > 0 {
            throttled!(info, "{} continue prefixes that were stored unseen, which are left to guesses", self.name);
        }
        self.last = Some(batch.identity());
    }

    fn next(&self) -> u64 {
        self.last.map_or(0, |(sequence, _)| sequence.wrapping_add(1))
    }

    fn lose_track(&mut self, cause: &str) {
        throttled!(warn, "{}: {cause}, so the rank's entries are dropped", self.name);
        self.mirror.clear();
        self.last = None;
    }

    fn set_live(&mut self, is_live: bool) {
        match (std::mem::replace(&mut self.is_live, is_live), is_live) {
            (false, true) => _ = self.fleet.live_feeds.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.fleet.live_feeds.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.set_live(false);
    }
}

struct ReplayStream(DealerSocket);

impl ReplayStream {
    const END: u64 = u64::MAX;

    async fn start(endpoint: &str, sequence: u64) -> Result<Self> {
        let mut socket = DealerSocket::new();
        let mut request = ZmqMessage::from(sequence.to_be_bytes().to_vec());
        request.push_front(Bytes::new());
        timeout(TIMEOUT, socket.connect(endpoint)).await.ok().context("no connection")??;
        socket.send(request).await?;
        Ok(Self(socket))
    }

    async fn next(&mut self) -> Result<Option<Batch>> {
        let batch = Batch::of(timeout(TIMEOUT, self.0.recv()).await.ok().context("no answer in time")??)?;
        Ok(Some(batch).filter(|batch| batch.sequence != Self::END))
    }
}
