//! A request's life, which `exchange` tells from top to bottom. Nothing here knows how the client is connected.
//!
//! | stage | files |
//! |---|---|
//! | admit | `admit`, `client` |
//! | prepare | `body`, `encoding`, `prepare` |
//! | route | `route`, `stored` |
//! | attempt, up to the first token | `dispatch`, `linger`, `preamble`, `watchdog`, `keep_alive` |
//! | attempt, if that fails | `failure`, `retry`, `outage`, `quarantine`, `redact` |
//! | attempt, from the first token | `answer`, `pump`, `inspector` |
//! | attempt, if a stream breaks | `resume` |
//! | respond | `respond`, `headers`, `account` |

mod account;
mod admit;
mod answer;
mod body;
mod client;
mod dispatch;
mod downstream;
mod edge;
mod encoding;
mod exchange;
mod failure;
mod forward;
mod headers;
mod hook;
mod inspector;
mod keep_alive;
mod linger;
mod outage;
mod own_answer;
mod passthrough;
mod preamble;
mod prepare;
mod pump;
mod quarantine;
mod redact;
mod respond;
mod resume;
mod retry;
mod route;
mod sink;
mod stored;
#[cfg(test)]
mod tests;
mod vitals;
mod watchdog;

pub use account::open_requests;
pub use admit::Purpose;
pub use body::{BodyBuffer, buffered_bytes, check_size, too_slow};
pub use client::{Client, bearer};
pub use downstream::{Downstream, Pumped};
pub use exchange::{Exchange, Pipeline};
pub use failure::Cause;
pub use inspector::ResponseInspector;
pub use passthrough::Passthrough;
pub use pump::ResponsePump;
pub use resume::{Break, Rewriter};
pub use sink::{BodySink, Stop};
pub use stored::STORED_RESPONSES;
