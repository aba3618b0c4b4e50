//! Keeps a background task running, since a task that died unseen would leave requests or workers waiting for good.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

/// The pause keeps a task that panics at once from spinning.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// Runs `task` on a copy of `inputs` until it returns, and starts it again after each panic.
pub fn supervise<I, F>(
    name: impl Display + Send + 'static,
    inputs: I,
    task: impl Fn(I) -> F + Send + 'static,
) -> AbortOnDropHandle<()>
where
    I: Clone + Send + 'static,
    F: Future + Send,
{
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let run = AssertUnwindSafe(task(inputs.clone())).catch_unwind();
            if run.await.is_ok() {
                return;
            }
            log::error!("{name} has panicked, and starts again");
            tokio::time::sleep(RESTART_PAUSE).await;
        }
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test]
    async fn a_task_starts_again_after_a_panic_but_not_after_its_end() {
        let runs = Arc::new(AtomicU32::new(0));
        let task = |runs: Arc<AtomicU32>| async move { assert!(runs.fetch_add(1, Ordering::Relaxed) > 0) };
        supervise("the task", runs.clone(), task).await.unwrap();
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }
}
