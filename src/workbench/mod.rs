//! A simulated engine, and what is built on it: replays in virtual time, the sizing of a fleet, a policy's cases, and the
//! demo's fleet.

mod calibrate;
pub mod cases;
mod edits;
mod figures;
mod growth;
mod hardware;
mod inventory;
mod layout;
pub mod live;
mod memory;
mod model;
mod observed;
pub mod parallel;
pub mod plot;
mod profile;
mod rank;
pub mod replay;
pub mod scenario;
pub mod sessions;
pub mod sizing;
mod stage;
mod timings;
pub mod trace;
pub mod traffic;
pub mod users;
mod workload;

pub use figures::{Answered, Figures, Tally};
pub use hardware::Hardware;
pub use layout::Layout;
pub use model::{Basis, PoolModel, WorkerModel};
pub use observed::ObservedFleet;
pub use workload::{Arrival, Workload};
