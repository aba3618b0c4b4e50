//! Reports of single requests: the access log, OTLP spans and the recorded trace. No request ever waits for them.

mod lines;
mod metrics;
mod otlp;
mod outbox;
mod recent;
mod recording;
mod trace;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use metrics::PoolMetrics;
pub use recent::Ended;
pub use recording::Recorded;
pub use trace::Trace;

use self::otlp::Collector;
use self::outbox::{ENTRY_BYTES, Outbox};
use crate::config::{ConfigError, Files, TelemetryConfig};

/// How long an exit waits for a slow disk or collector.
const FLUSH: Duration = Duration::from_secs(2);

/// Where one version of the config sends reports.
pub struct Destinations {
    access_log: Option<Arc<PathBuf>>,
    collector: Option<Arc<Collector>>,
    pub recording: Option<Arc<PathBuf>>,
}

impl Destinations {
    /// `None` if there are none.
    pub fn new(config: &TelemetryConfig, files: &mut Files) -> Result<Option<Arc<Self>>, ConfigError> {
        let locate = |key, path: &Option<PathBuf>| {
            path.as_ref().map(|path| lines::locate(key, path, files).map(Arc::new)).transpose()
        };
        let (access_log, recording) = (locate("access_log", &config.access_log)?, locate("record", &config.record)?);
        let collector = config.otlp.as_ref().map(|otlp| Collector::new(otlp, files).map(Arc::new)).transpose()?;
        let is_any = access_log.is_some() || collector.is_some() || recording.is_some();
        Ok(is_any.then(|| Self { access_log, collector, recording }.into()))
    }
}

/// A request that has ended. It serialises as its line in the access log, and holds no prompt and no key.
#[derive(Serialize)]
pub struct Entry {
    /// When it arrived.
    #[serde(serialize_with = "lines::timestamp")]
    pub time: SystemTime,
    pub request_id: String,
    #[serde(rename = "trace_id")]
    pub trace: Option<Trace>,
    pub client: Option<IpAddr>,
    pub tenant: Option<Arc<str>>,
    pub method: &'static str,
    pub route: &'static str,
    pub status: u16,
    pub cause: Option<&'static str>,
    pub pool: Option<Arc<str>>,
    pub policy: Option<String>,
    pub worker: Option<String>,
    pub rank: Option<i64>,
    pub prefill_worker: Option<String>,
    pub prefill_rank: Option<i64>,
    pub attempts: u32,
    pub queue_ms: f64,
    pub first_token_ms: Option<f64>,
    pub duration_ms: f64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub predicted_cached_tokens: Option<u32>,
    pub output_tokens: Option<u64>,
}

pub struct Telemetry {
    access_log: Outbox<PathBuf, Arc<Entry>>,
    spans: Outbox<Collector, Arc<Entry>>,
    recording: Outbox<PathBuf, Recorded>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Telemetry {
    pub fn start() -> Self {
        let (closing, tasks) = (CancellationToken::new(), TaskTracker::new());
        let access_log = Outbox::start("the access log", &tasks, closing.clone(), lines::append);
        let spans = Outbox::start("the OTLP export", &tasks, closing.clone(), Collector::export);
        let recording = Outbox::start("the recorded trace", &tasks, closing.clone(), lines::append);
        tasks.close();
        Self { access_log, spans, recording, closing, tasks }
    }

    /// `to` is where the config points now, however long ago the request arrived.
    pub fn report(&self, to: &Destinations, entry: Entry, recorded: Option<Recorded>) {
        if let Some((path, recorded)) = to.recording.as_ref().zip(recorded) {
            let bytes = ENTRY_BYTES + size_of_val(&recorded.prefixes[..]);
            self.recording.post(path, recorded, bytes);
        }
        let entry = Arc::new(entry);
        if let Some(path) = &to.access_log {
            self.access_log.post(path, entry.clone(), ENTRY_BYTES);
        }
        if let Some(collector) = to.collector.as_ref().filter(|_| entry.trace.is_some_and(|it| it.span.is_some())) {
            self.spans.post(collector, entry, ENTRY_BYTES);
        }
    }

    /// Delivers what is waiting, before the process exits.
    pub async fn flush(&self) {
        self.closing.cancel();
        _ = tokio::time::timeout(FLUSH, self.tasks.wait()).await;
    }
}
