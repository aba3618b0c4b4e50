//! The real binary, over real sockets. Each module is one topic.

mod support;

mod protocols;
