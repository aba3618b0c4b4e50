//! A request's life, as the stages of an `exchange`. Nothing here knows how the client is connected.
//!
//! | stage | files |
//! |---|---|
//! | admit | `admit`, `client`, `edge` |
//! | prepare | `body`, `encoding`, `prepare`, `hook` |
//! | route | `route`, `itinerary`, `stored` |
//! | attempt, up to the first token | `search`, `sender`, `dispatch`, `hosted`, `linger`, `preamble`, `watchdog`, `keep_alive` |
//! | attempt, if that fails | `failure`, `retry`, `fallback`, `outage`, `quarantine`, `redact` |
//! | attempt, from the first token | `answer`, `relay`, `pump`, `inspector`, `editor`, `meter` |
//! | attempt, if a stream breaks | `resume` |
//! | respond | `own_answer`, `respond`, `headers`, `account` |
//! | all of them, for a body that is not read | `forward`, `passthrough` |

mod account;
mod admit;
mod answer;
mod body;
mod client;
mod dispatch;
mod downstream;
mod edge;
mod editor;
mod encoding;
mod exchange;
mod failure;
mod fallback;
mod forward;
mod headers;
mod hook;
mod hosted;
mod inspector;
mod itinerary;
mod keep_alive;
mod linger;
mod meter;
mod outage;
mod own_answer;
mod passthrough;
mod preamble;
mod prepare;
mod pump;
mod quarantine;
mod redact;
mod relay;
mod respond;
mod resume;
mod retry;
mod route;
mod search;
mod sender;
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
pub use edge::{ClientAddress, is_forwarding_header};
pub use editor::Editor;
pub use exchange::{Exchange, Pipeline};
pub use failure::Cause;
pub use inspector::ResponseInspector;
pub use meter::Meter;
pub use passthrough::Passthrough;
pub use pump::ResponsePump;
pub use resume::{Break, Rewriter};
pub use route::preview;
pub use sink::{BodySink, Stop};
pub use stored::STORED_RESPONSES;
