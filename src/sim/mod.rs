//! A simulated engine, and what is built on it: replays in virtual time, a policy's cases, and the demo's fleet.

pub mod cases;
pub mod live;
pub mod plot;
mod rank;
pub mod replay;
pub mod trace;
pub mod traffic;

pub use rank::Hardware;
