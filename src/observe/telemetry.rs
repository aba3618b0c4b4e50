//! Reports of single requests: the access log, OTLP spans and the recorded trace. No request ever waits for them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::batch::{BatchQueue, ENTRY_BYTES};
use super::destinations::Destinations;
use super::log_file;
use super::otlp::Collector;
use super::recording::Recorded;
use super::summary::Summary;

/// How long an exit waits for a slow disk or collector.
const FLUSH: Duration = Duration::from_secs(2);

pub struct Telemetry {
    access_log: BatchQueue<PathBuf, Arc<Summary>>,
    spans: BatchQueue<Collector, Arc<Summary>>,
    recording: BatchQueue<PathBuf, Recorded>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Telemetry {
    pub fn start() -> Self {
        let closing = CancellationToken::new();
        let tasks = TaskTracker::new();
        let access_log = BatchQueue::start("the access log", &tasks, closing.clone(), log_file::append);
        let spans = BatchQueue::start("the OTLP export", &tasks, closing.clone(), Collector::export);
        let recording = BatchQueue::start("the recorded trace", &tasks, closing.clone(), log_file::append);
        tasks.close();
        Self { access_log, spans, recording, closing, tasks }
    }

    /// `to` is where the config points now, however long ago the request arrived.
    pub fn report(&self, to: &Destinations, summary: &Summary, recorded: Option<Box<Recorded>>) {
        if let Some((path, recorded)) = to.recording.as_ref().zip(recorded)
            && (summary.status.is_success() || summary.chunks > 0)
        {
            let bytes = ENTRY_BYTES + size_of_val(&recorded.prefixes[..]);
            self.recording.post(path, recorded.finish(summary), bytes);
        }
        let summary = Arc::new(summary.clone());
        if let Some(path) = &to.access_log {
            self.access_log.post(path, summary.clone(), ENTRY_BYTES);
        }
        if let Some(collector) = &to.collector
            && summary.trace().is_some_and(|trace| trace.span.is_some())
        {
            self.spans.post(collector, summary, ENTRY_BYTES);
        }
    }

    /// Delivers what is waiting, before the process exits.
    pub async fn flush(&self) {
        self.closing.cancel();
        _ = tokio::time::timeout(FLUSH, self.tasks.wait()).await;
    }
}
