//! A bounded queue, with a task that delivers its items in batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// About what a request's entry takes in memory.
pub const ENTRY_BYTES: usize = 512;
const CAPACITY_BYTES: usize = 16_384 * ENTRY_BYTES;
/// About 1 MB of spans, well within what collectors take.
const BATCH: usize = 1024;
/// Lets a batch gather, so that a request does not cost a write and a wake-up.
const GATHER: Duration = Duration::from_millis(100);

/// `To` is the destination. A reload can change it, and a batch goes to the latest.
pub struct BatchQueue<To, Item> {
    name: &'static str,
    queue: mpsc::UnboundedSender<(Arc<To>, Item, OwnedSemaphorePermit)>,
    /// In bytes.
    room: Arc<Semaphore>,
    /// Since the queue was last empty.
    dropped: Arc<AtomicU64>,
}

impl<To: Send + Sync + 'static, Item: Send + 'static> BatchQueue<To, Item> {
    pub fn start<Delivery: Future<Output = Result<()>> + Send>(
        name: &'static str,
        tasks: &TaskTracker,
        closing: CancellationToken,
        deliver: impl Fn(Arc<To>, Vec<Item>) -> Delivery + Send + 'static,
    ) -> Self {
        let (queue, mut waiting) = mpsc::unbounded_channel();
        let batches = Self { name, queue, room: Semaphore::new(CAPACITY_BYTES).into(), dropped: Arc::default() };
        let dropped = batches.dropped.clone();
        tasks.spawn(async move {
            let mut last_error = None;
            loop {
                let mut posted = Vec::new();
                tokio::select! {
                    biased;
                    _ = waiting.recv_many(&mut posted, BATCH) => {}
                    () = closing.cancelled() => {}
                }
                let Some(latest) = posted.last().map(|(to, ..)| to.clone()) else { return };
                let outcome = deliver(latest, posted.into_iter().map(|(_, item, _)| item).collect()).await;
                let error = outcome.err().map(|error| format!("{error:#}"));
                match &error {
                    _ if error == last_error => {}
                    Some(error) => log::error!("{name} is losing entries: {error}"),
                    None => log::info!("{name} works again"),
                }
                last_error = error;
                if waiting.len() < BATCH {
                    if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                        log::warn!("{name} has caught up; entries dropped: {count}");
                    }
                    closing.run_until_cancelled(tokio::time::sleep(GATHER)).await;
                }
            }
        });
        batches
    }

    pub fn post(&self, to: &Arc<To>, item: Item, bytes: usize) {
        match self.room.clone().try_acquire_many_owned(bytes as u32) {
            Ok(room) => _ = self.queue.send((to.clone(), item, room)),
            Err(_) if self.dropped.fetch_add(1, Ordering::Relaxed) > 0 => {}
            Err(_) => log::warn!("{} cannot keep up, and is dropping entries", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_is_bounded_in_bytes_and_gets_its_room_back() {
        let (sender, mut delivered) = mpsc::unbounded_channel();
        let deliver = move |_, batch| std::future::ready(sender.send(batch).map_err(Into::into));
        let batches = BatchQueue::start("it", &TaskTracker::new(), CancellationToken::new(), deliver);
        for _ in 0..2 {
            (1..=3).for_each(|item| batches.post(&Arc::new(()), item, CAPACITY_BYTES / 2));
            assert_eq!(delivered.recv().await, Some(vec![1, 2]));
        }
    }
}
