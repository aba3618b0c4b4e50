//! Any server with OpenAI's API, and the part of that API which the other engines share.

pub mod models;
pub mod probe;
pub mod reply;
