//! A pool's live state: load, health, the prefix index and sticky sessions. It outlives every reload.

mod affinity;
mod backlog;
mod capacity;
mod claim;
mod context;
mod curve;
mod event;
mod health;
mod lease;
mod liveness;
mod load;
mod loads;
mod pace;
mod prefix;
mod reported;
mod residents;
mod room;
mod sessions;
mod speed;
mod state;
mod view;
mod worker;

pub use claim::Claim;
pub use context::{Footprint, History};
pub use event::{FleetEvent, Observer};
pub use health::OutlierState;
pub use lease::{Conflict, Lease, Seen};
pub use liveness::Liveness;
pub use load::{Facts, Totals};
pub use prefix::{Match, PrefixIndex};
pub use reported::{Mark, Reading};
pub use room::Recognised;
pub use state::Fleet;
pub use view::{TargetLoad, Tiebreak};
pub use worker::*;
