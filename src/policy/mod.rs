//! Routing policies: Rhai scripts over the facts and vector operations that Rust supplies.

mod api;
mod budget;
mod call;
mod compile;
mod context;
mod diagnose;
mod facts;
mod limits;
mod lint;
mod sandbox;
mod script;
mod shipped;
mod verdict;

pub use context::{Conditions, Doubt, PickContext, RoutingRequest, StatedFacts};
pub use facts::{REQUEST_FACTS, TARGET_FACTS};
pub use script::{Policy, definitions};
pub use shipped::SHIPPED;
pub use verdict::{Choice, Effects, Verdict};
