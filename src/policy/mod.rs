//! Routing policies and the request hook: Rhai scripts over the facts and vector operations that Rust supplies.

mod api;
mod budget;
mod call;
mod compile;
mod context;
mod diagnose;
mod draft;
mod facts;
mod hook;
mod limits;
mod lint;
mod pitfalls;
mod program;
mod sandbox;
mod script;
mod shipped;
mod verdict;

pub use context::{Conditions, Doubt, PickContext, RoutingRequest, Side, StatedFacts};
pub use facts::{REQUEST_FACTS, TARGET_FACTS};
pub use hook::{Hook, HookOutcome, HookStop};
pub use program::Params;
pub use script::{CandidatePolicy, Policy, definitions};
pub use shipped::{BASELINES, SHIPPED};
pub use verdict::{Choice, Effects, Selection, Verdict};
