//! Where one version of the config sends reports.

use std::path::PathBuf;
use std::sync::Arc;

use super::log_file;
use super::otlp::Collector;
use crate::config::{ConfigError, Files, TelemetryConfig};

pub struct Destinations {
    pub(super) access_log: Option<Arc<PathBuf>>,
    pub(super) collector: Option<Arc<Collector>>,
    pub recording: Option<Arc<PathBuf>>,
}

impl Destinations {
    /// `None` if there are none.
    pub fn new(config: &TelemetryConfig, files: &mut Files) -> Result<Option<Arc<Self>>, ConfigError> {
        let locate = |key, path: &Option<PathBuf>| {
            path.as_ref().map(|path| log_file::locate(key, path, files).map(Arc::new)).transpose()
        };
        let access_log = locate("access_log", &config.access_log)?;
        let recording = locate("record", &config.record)?;
        let collector = config.otlp.as_ref().map(|otlp| Collector::new(otlp, files).map(Arc::new)).transpose()?;
        let is_any = access_log.is_some() || collector.is_some() || recording.is_some();
        Ok(is_any.then(|| Self { access_log, collector, recording }.into()))
    }

    /// The share of new traces to export, if there is a collector.
    pub fn sample(&self) -> Option<f64> {
        self.collector.as_ref().map(|collector| collector.sample)
    }
}
