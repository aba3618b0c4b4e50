//! Who may take a request, what the script makes of that, and the queue behind `hold`.
//!
//! Nothing here reads a clock or a socket, so `serve`, `replay`, `test` and `explain` all run this same code.

mod decide;
mod decision;
mod eligible;
mod explain;
mod outage;
mod pool;
mod queue;
mod roster;
mod trial;

pub use decision::{Decision, Hold, HoldCause, Outcome, Placement};
pub use explain::{Candidate, Explanation, LegExplanation};
pub use pool::{Pool, PoolState, ScriptErrors, by_model};
pub use queue::{Driver, HoldLog, Pause, Ticket, Wake};
pub use trial::{hook_weaknesses, try_hook, try_out, weaknesses};
