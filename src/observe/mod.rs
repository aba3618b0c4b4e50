//! What is told of each request, all from its one summary: metrics, recent requests, the access log and spans.

mod batch;
mod destinations;
mod ledger;
mod line;
mod log_file;
mod metrics;
mod otlp;
mod recent;
mod recording;
mod sides;
mod story;
mod summary;
mod telemetry;
mod trace;

pub use destinations::Destinations;
pub use ledger::{Labels, Row, Tokens};
pub use line::Line;
pub use metrics::{DemandToken, PoolMetrics};
pub use recording::{Recorded, Served};
pub use sides::{SideFigures, quantile};
pub use story::story;
pub use summary::{Arrival, Attempt, Held, Summary, TargetName, Usage};
pub use telemetry::Telemetry;
pub use trace::Trace;
