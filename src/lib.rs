//! A programmable gateway for LLM inference fleets. `docs/architecture.md` is the map of these modules.

pub mod admin;
pub mod cli;
pub mod clock;
pub mod config;
pub mod control;
#[deny(clippy::disallowed_methods)]
pub mod engine;
pub mod error;
#[cfg_attr(not(feature = "kv-events"), path = "events/absent.rs")]
pub mod events;
#[deny(clippy::disallowed_methods)]
pub mod fleet;
pub mod ingress;
pub mod json;
pub mod observe;
pub mod pipeline;
#[deny(clippy::disallowed_methods)]
pub mod policy;
pub mod quota;
pub mod replicas;
pub mod request;
#[deny(clippy::disallowed_methods)]
pub mod scheduler;
pub mod server;
mod supervise;
mod throttle;
pub mod upstream;
pub mod workbench;
