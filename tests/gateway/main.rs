//! The real binary, over real sockets. Each module is one topic.

mod support;

mod explain;
mod lifecycle;
mod manual;
mod metrics;
mod packaging;
mod page;
mod protocols;
mod replicas;
mod status;
mod telemetry;
