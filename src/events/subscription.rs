//! The feeds of one worker's ranks.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::feed::Feed;
use crate::clock::{self, Seconds};
use crate::config::CacheEvents;
use crate::engine;
use crate::engine::pages::Pages;
use crate::fleet::{Fleet, Status, Target};

/// A worker that names no sources is asked again this often.
const ASK_EVERY: Seconds = 10.0;

#[derive(Default)]
pub struct Subscription {
    /// The slot and epoch of each target that the feeds were started for.
    followed: Vec<(usize, u32)>,
    /// The ports that the config stated then, for the pool and for the worker.
    ports: [Option<u16>; 4],
    feeds: JoinSet<()>,
    ask_at: Seconds,
    /// The last failure that was logged.
    last_error: String,
}

impl Subscription {
    /// Follows `targets`, which are one worker's. `pages` are that worker's.
    pub async fn renew(
        &mut self,
        pool: &str,
        fleet: &Arc<Fleet>,
        targets: &[Target],
        stated: &CacheEvents,
        pages: &impl Pages,
    ) {
        let up = targets.iter().filter(|target| target.worker.status == Status::Up);
        let followed = Vec::from_iter(up.map(|target| (target.slot, target.worker.epoch)));
        let Some(worker) = targets.first().map(|target| &target.worker.config) else { return };
        let ports = [stated.port, stated.replay_port, worker.events_port, worker.events_replay_port];
        if followed != self.followed || ports != self.ports {
            *self = Self { followed, ports, ..Self::default() };
        }
        // A feed ends only by a panic.
        if self.feeds.try_join_next().is_some() {
            log::error!("pool {pool}: a feed of cache events has panicked, so its worker's feeds start again");
            self.feeds.shutdown().await;
        }
        if self.followed.is_empty() || !self.feeds.is_empty() || clock::now() < self.ask_at {
            return;
        }
        self.ask_at = clock::now() + ASK_EVERY;
        match engine::events::sources(pages, targets, stated).await {
            Ok(sources) => {
                let feeds = targets.iter().zip(sources).map(|(target, source)| Feed::new(pool, fleet, target, source));
                self.feeds = feeds.map(Feed::run).collect();
            }
            Err(error) if error.to_string() == self.last_error => {}
            Err(error) => {
                log::warn!("pool {pool}: no cache events from {}: {error}", worker.url);
                self.last_error = error.to_string();
            }
        }
    }
}
