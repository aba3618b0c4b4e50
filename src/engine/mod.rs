//! All that is known about each engine, with a folder for each.

pub mod plan;
pub mod sanitize;
pub mod sglang;
pub mod vllm;
