//! All that is known about each engine, with a folder for each.
//!
//! `plan`, `reply`, `probe`, `events`, `call`, `resume` and `shortfalls` choose the folder by an exhaustive match,
//! so the compiler lists what a new engine must fill in. Nothing here does I/O or reads a clock: the caller fetches
//! `pages`.

pub mod call;
pub mod command;
pub mod event;
pub mod event_array;
pub mod events;
pub mod openai;
pub mod pages;
pub mod plan;
pub mod probe;
pub mod readings;
pub mod reply;
pub mod resume;
pub mod sanitize;
pub mod sglang;
pub mod shortfalls;
pub mod usage;
pub mod version;
pub mod vllm;
