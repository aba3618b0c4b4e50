//! SGLang.

pub mod plan;
pub mod reply;
