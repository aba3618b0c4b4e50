//! The `[telemetry]` table.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret::Secret;
use super::values::WorkerUrl;

/// Where each request is reported.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    /// A file that gets a line of JSON for each request, or "-" for standard output.
    pub access_log: Option<PathBuf>,
    /// A file that gets a trace for `shunter replay`: lengths and hashes, and no text.
    pub record: Option<PathBuf>,
    pub otlp: Option<OtlpConfig>,
}

/// Exports a span for each request.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OtlpConfig {
    /// The collector's OTLP/HTTP address, such as "http://127.0.0.1:4318".
    pub url: WorkerUrl,
    /// The share of requests that are traced, of those that bring no `traceparent`. All if omitted.
    #[schemars(range(min = 0, max = 1))]
    pub sample: Option<f64>,
    /// The spans' `service.name`. "shunter" if omitted.
    pub service: Option<String>,
    /// Sent to the collector as a bearer token.
    pub api_key: Option<Secret>,
    /// Further headers for the collector.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
}
