//! Lets background tasks save or send their last state before the process ends.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// A disk or a peer that hangs holds up the exit no longer than this.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Farewell {
    begun: CancellationToken,
    tasks: TaskTracker,
}

impl Farewell {
    /// Runs a task that ends soon after `begun` does.
    pub fn awaits(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.tasks.spawn(task);
    }

    pub async fn begun(&self) {
        self.begun.cancelled().await;
    }

    /// Tells the tasks that the process is ending, and waits for them.
    pub async fn take(&self) {
        self.begun.cancel();
        self.tasks.close();
        _ = tokio::time::timeout(TIMEOUT, self.tasks.wait()).await;
    }
}
