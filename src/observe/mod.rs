//! What is told of each request, all from its one summary: metrics, recent requests, the access log and spans.

mod batch;
mod destinations;
mod ledger;
mod lines;
mod metrics;
mod otlp;
mod recent;
mod recording;
mod summary;
mod telemetry;
mod trace;

pub use destinations::Destinations;
pub use ledger::{Labels, Row, Tokens};
pub use metrics::{DemandToken, PoolMetrics};
pub use recording::Recorded;
pub use summary::{Arrival, Summary, TargetName, Usage};
pub use telemetry::Telemetry;
pub use trace::Trace;
