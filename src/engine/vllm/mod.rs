//! vLLM.

pub mod command;
pub mod events;
pub mod load;
pub mod plan;
pub mod probe;
pub mod reply;
pub mod version;
