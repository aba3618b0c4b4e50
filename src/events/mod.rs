//! Follows the engines' KV cache events, so that the prefix index knows what a rank holds instead of guessing.
//!
//! Events speak of token ids, so a pool that uses them hashes its prompts as ids too. The index goes on guessing from
//! what is sent, and events confirm or remove its entries. Wherever they fail, the guesses are what is left.

mod chain;
mod feed;
mod mirror;
mod source;
mod template;
mod tokenizer;
mod wire;

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use tokio::task::JoinSet;

pub use tokenizer::Tokenizer;

use self::feed::Feed;
use crate::clock::{self, Seconds};
use crate::fleet::{Fleet, Status, Target};

/// A worker that names no sources is asked again this often.
const ASK_EVERY: Seconds = 10.0;

/// The feeds of one worker's ranks.
#[derive(Default)]
pub struct Subscription {
    /// The slot and epoch of each target that they were started for.
    followed: Vec<(usize, u32)>,
    feeds: JoinSet<()>,
    ask_at: Seconds,
    complaint: String,
}

impl Subscription {
    /// Follows `targets`, which are one worker's or none. `ask` gets a page of that worker.
    pub async fn renew<F>(
        &mut self,
        pool: &str,
        fleet: &Arc<Fleet>,
        targets: &[Target],
        ask: impl FnOnce(&'static str) -> F,
    ) where
        F: Future<Output = Result<Value>>,
    {
        let up = targets.iter().filter(|target| target.worker.status == Status::Up);
        let followed = Vec::from_iter(up.map(|target| (target.slot, target.worker.epoch)));
        if followed != self.followed {
            *self = Self { followed, ..Self::default() };
        }
        if self.followed.is_empty() || !self.feeds.is_empty() || clock::now() < self.ask_at {
            return;
        }
        self.ask_at = clock::now() + ASK_EVERY;
        match source::discover(targets, ask).await {
            Ok(sources) => {
                let feeds = targets.iter().zip(sources).map(|(target, source)| Feed::new(pool, fleet, target, source));
                self.feeds = feeds.map(Feed::run).collect();
            }
            Err(error) if error.to_string() == self.complaint => {}
            Err(error) => {
                log::warn!("pool {pool}: no cache events from {}: {error}", targets[0].worker.url());
                self.complaint = error.to_string();
            }
        }
    }
}
