//! A bounded queue of entries, with a task that delivers them in batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Entry;

/// About 8 MB of entries.
const CAPACITY: usize = 16_384;
/// About 1 MB of spans, well within what collectors take.
const BATCH: usize = 1024;
/// Lets a batch gather, so that a request does not cost a write and a wake-up.
const GATHER: Duration = Duration::from_millis(100);

pub type Batch<Item = Entry> = Vec<Arc<Item>>;

/// `To` is the destination, which a reload can change.
pub struct Outbox<To, Item = Entry> {
    name: &'static str,
    queue: mpsc::Sender<(Arc<To>, Arc<Item>)>,
    dropped: AtomicU64,
}

impl<To: Send + Sync + 'static, Item: Send + Sync + 'static> Outbox<To, Item> {
    pub fn start<Delivery: Future<Output = Result<()>> + Send>(
        name: &'static str,
        tasks: &TaskTracker,
        closing: CancellationToken,
        deliver: impl Fn(Arc<To>, Batch<Item>) -> Delivery + Send + 'static,
    ) -> Self {
        let (queue, mut waiting) = mpsc::channel(CAPACITY);
        tasks.spawn(async move {
            let mut last_error = None;
            loop {
                let mut posted: Vec<(Arc<To>, _)> = Vec::new();
                tokio::select! {
                    biased;
                    _ = waiting.recv_many(&mut posted, BATCH) => {}
                    () = closing.cancelled() => {}
                }
                let Some(latest) = posted.last().map(|(to, _)| to.clone()) else { return };
                let outcome = deliver(latest, posted.into_iter().map(|(_, entry)| entry).collect()).await;
                let error = outcome.err().map(|error| format!("{error:#}"));
                match &error {
                    _ if error == last_error => {}
                    Some(error) => log::error!("{name} is losing entries: {error}"),
                    None => log::info!("{name} works again"),
                }
                last_error = error;
                if waiting.len() < BATCH {
                    closing.run_until_cancelled(tokio::time::sleep(GATHER)).await;
                }
            }
        });
        Self { name, queue, dropped: AtomicU64::new(0) }
    }

    pub fn post(&self, to: &Arc<To>, entry: &Arc<Item>) {
        if self.queue.try_send((to.clone(), entry.clone())).is_err() {
            let dropped = self.dropped.fetch_add(1, Ordering::Relaxed) + 1;
            if dropped.is_power_of_two() {
                log::warn!("{} cannot keep up; entries dropped so far: {dropped}", self.name);
            }
        }
    }
}
