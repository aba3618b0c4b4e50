//! The real binary, over real sockets. Each module is one topic.

mod support;

mod lifecycle;
mod manual;
mod packaging;
mod protocols;
mod telemetry;
