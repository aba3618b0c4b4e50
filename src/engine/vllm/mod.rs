//! vLLM.

pub mod plan;
