//! Requests that a script has held: how they join, the order in which they wait, and the passes that ask again.

mod driver;
mod entry;
mod last_hold;
mod line;
mod pass;

pub use driver::{Driver, Pause, Wake};
pub use entry::Ticket;
pub(super) use line::Queue;
