//! Pingora's phases, and every step that we take around Pingora. Nothing below this module names its server types.

mod connection;
mod deadline;
mod front;
mod lent;
mod phases;
mod session;
mod trainer;

pub use front::Front;
