//! A simulated engine, and what is built on it: replays in virtual time, a policy's cases, and the demo's fleet.

pub mod cases;
mod figures;
pub mod live;
pub mod plot;
mod rank;
pub mod replay;
pub mod trace;
pub mod traffic;

pub use figures::Figures;
pub use rank::Hardware;
