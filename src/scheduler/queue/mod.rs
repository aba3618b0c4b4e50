//! Requests that a script has held: how they join, the order in which they wait, and the passes that ask again.

mod driver;
mod entry;
mod hold_log;
mod last_hold;
mod line;
mod pass;

pub use driver::{Driver, Pause, Wake};
pub use entry::Ticket;
pub use hold_log::HoldLog;
pub(super) use line::Queue;
