//! The real binary, over real sockets. Each module is one topic.

mod support;

mod lifecycle;
mod protocols;
mod telemetry;
