//! Has an engine test itself, where its health route only repeats the result of the last such test.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::prober::Prober;
use crate::clock::Seconds;
use crate::config::Engine;
use crate::engine::pages::Pages;
use crate::engine::probe::self_test_path;

/// SGLang gives up its test after 20 s.
const TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SelfTest {
    running: Option<AbortOnDropHandle<()>>,
    /// Each rank's last figure of progress.
    progress: Vec<Option<f64>>,
    /// When the worker was last seen to be idle or to make progress.
    moved_at: Option<Seconds>,
}

impl SelfTest {
    /// Takes in the ranks' progress, and gives the time since which the worker has had work and made none.
    pub fn stalled_since(&mut self, progress: Vec<Option<f64>>, has_work: bool, now: Seconds) -> Seconds {
        if !has_work || progress != self.progress {
            self.moved_at = None;
        }
        self.progress = progress;
        *self.moved_at.get_or_insert(now)
    }

    /// Starts a test unless one is running. It runs beside the checks, which will see its result.
    pub fn start(&mut self, engine: Engine, prober: &Prober) {
        let Some(path) = self_test_path(engine) else { return };
        if self.running.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let prober = prober.apart(TIMEOUT);
            self.running = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                _ = prober.get(path).await;
                tokio::time::sleep(PAUSE).await;
            })));
        }
    }
}
