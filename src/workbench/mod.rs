//! A simulated engine, and what is built on it: replays in virtual time, a policy's cases, and the demo's fleet.

pub mod cases;
mod edits;
mod figures;
mod hardware;
mod layout;
pub mod live;
mod memory;
pub mod plot;
mod rank;
pub mod replay;
pub mod sessions;
mod stage;
pub mod trace;
pub mod traffic;
mod workload;

pub use figures::Figures;
pub use hardware::Hardware;
pub use layout::Layout;
pub use workload::{Arrival, Workload};
